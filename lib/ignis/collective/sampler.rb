# frozen_string_literal: true

module Ignis
  module Collective
    # Shares out a dataset's indices: every rank gets as many, in an order that changes with the epoch. The ranks
    # need only the same seed, and exchange nothing.
    #
    #   sampler = Sampler.new(dataset, comm)
    #   epochs.times { |epoch| sampler.batches(epoch, 32).each { |indices| ... } }
    class Sampler
      # The number of indices that each rank gets in an epoch.
      attr_reader :size

      # +dataset+ is a count, or anything with a +size+ or +length+. If it does not divide among the ranks, the
      # shares are filled up with indices used twice, or with +drop_last+ some are left out. +rank+ is needed
      # only where the process has several.
      def initialize(dataset, communicator, shuffle: true, seed: 0, drop_last: false, rank: nil)
        Communicator.__send__(:check_instance, communicator)
        @count = count_of(dataset)
        @ranks = communicator.size
        @rank = rank_in(communicator, rank)
        @seed = natural(seed, "seed")
        @shuffle = shuffle
        @size = (drop_last ? @count : @count + @ranks - 1) / @ranks
      end

      # This rank's indices in an epoch, counted from 0.
      def indices(epoch)
        order = Array.new(@count, &:itself)
        random = Random.new((@seed << 64) + natural(epoch, "epoch"))
        order.shuffle!(random:) if @shuffle
        Array.new(size) { |index| order[((index * @ranks) + @rank) % @count] }
      end

      # The same in Arrays of +batch_size+, the last perhaps shorter. All the ranks' nth batches together are the nth
      # that one rank would get with batches that many times as large.
      def batches(epoch, batch_size)
        raise ArgumentError, "batch_size must be 1 or more" if natural(batch_size, "batch_size").zero?

        indices(epoch).each_slice(batch_size).to_a
      end

      def inspect = "#<#{self.class} rank=#{@rank}/#{@ranks} size=#{size} of #{@count}>"
      alias to_s inspect

      private

      # A tensor's +size+ is its shape, or the number of all its elements.
      def count_of(dataset)
        return natural(dataset, "A dataset's size") if dataset.is_a?(Numeric)
        return natural(dataset.shape.first, "A dataset's first dimension") if dataset.respond_to?(:shape)

        method = %i[size length].find { |name| dataset.respond_to?(name) }
        raise ArgumentError, "Expected a count, or a dataset with a size; got #{dataset.class}" unless method

        natural(dataset.public_send(method), "A dataset's size")
      end

      def rank_in(communicator, rank)
        own = communicator.local_ranks
        return own.first if rank.nil? && own.size == 1
        return rank if rank.is_a?(Integer) && rank.between?(0, @ranks - 1)

        raise ArgumentError, "rank: must say whose share this is, such as one of #{own}; got #{rank.inspect}"
      end

      def natural(number, what)
        return number if number.is_a?(Integer) && number >= 0

        raise ArgumentError, "#{what} must be an Integer from 0 up, got #{number.inspect}"
      end
    end
  end
end
