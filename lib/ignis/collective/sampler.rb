# frozen_string_literal: true

require_relative "sampler/row_count"

module Ignis
  module Collective
    # Shares out a dataset's indices among the ranks that a communicator has at the time, also after +heal!+, +shrink+
    # or +grow+. It waits for no other rank. If the ranks' Samplers disagree, the next collective raises MismatchError.
    #
    #   sampler = Sampler.new(dataset, comm)
    #   epochs.times { |epoch| sampler.batches(epoch, 32).each { |indices| ... } }
    class Sampler
      # +dataset+ is a count, or anything with a +size+ or +length+. If it does not divide among the ranks, +pad+ fills
      # up the shares with indices used twice, and +drop_last+ leaves some out. With neither, the shares differ by one.
      # +pad+ defaults to +shuffle+. +rank+ is needed only where the process has several.
      def initialize(dataset, communicator, shuffle: true, seed: 0, drop_last: false, pad: nil, rank: nil)
        Communicator.__send__(:check_instance, communicator)
        raise ArgumentError, "pad: fills up the shares, and drop_last: cuts them. Give one." if pad && drop_last

        @lineage = communicator.__send__(:lineage)
        @count = natural(RowCount.of(dataset), "A dataset's size")
        @seed = natural(seed, "seed")
        @shuffle = shuffle
        @drop_last = drop_last
        @pad = pad.nil? ? shuffle && !drop_last : pad
        @first_rank = checked_rank(rank)
        @local_id = self.communicator.local_ranks.zip(@lineage.local_ids).to_h[@first_rank]
        claim("settings")
      end

      # The number of indices that this rank gets in an epoch.
      def size = share_size(@count, rank)

      # This rank's indices in an epoch, counted from 0. +skip+ leaves out the epoch's first so many rows, counted over
      # all ranks, so that an epoch can be resumed on any number of them.
      def indices(epoch, skip: 0)
        rows = order(natural(epoch, "epoch")).drop(natural(skip, "skip"))
        first = rank
        claim("settings")
        start = " at row #{skip}#{" of epoch #{epoch}" if @shuffle}"
        claim("start", start, share: first)
        claim("start, the last of #{settings}", start, replaces: true)
        ranks = communicator.size
        Array.new(share_size(rows.size, first)) { |index| rows[(first + (index * ranks)) % rows.size] }
      end

      # The same in Arrays of up to +batch_size+. Every rank gets as many batches, unless one would then be empty.
      def batches(epoch, batch_size, skip: 0)
        raise ArgumentError, "batch_size must be 1 or more" if natural(batch_size, "batch_size").zero?

        batches = indices(epoch, skip:).each_slice(batch_size).to_a
        claim("batches", " in batches of #{batch_size}")
        longest_share = share_size([@count - skip, 0].max, 0)
        lacks_a_batch = batches.size * batch_size < longest_share
        batches << [batches.last.pop] if lacks_a_batch && batches.any? && batch_size > 1
        batches
      end

      def inspect
        "#<#{self.class} rank=#{rank}/#{communicator.size} size=#{size} of #{@count}>"
      rescue CommunicatorError
        "#<#{self.class} of a dropped rank>"
      end
      alias to_s inspect

      private

      def communicator = @lineage.communicator

      # The present number of the rank whose share this is. One of another process is known only by its number.
      def rank
        place = @lineage.local_ids.index(@local_id)
        return communicator.local_ranks[place] if place
        return @first_rank if @local_id.nil? && @first_rank < communicator.size

        raise CommunicatorError, "This Sampler is for rank #{@first_rank}, which the communicator has dropped"
      end

      def order(epoch)
        rows = Array.new(@count, &:itself)
        @shuffle ? rows.shuffle!(random: Random.new((@seed << 64) + epoch)) : rows
      end

      def share_size(rows, rank)
        even, left_over = rows.divmod(communicator.size)
        return even if @drop_last || left_over.zero?

        @pad || rank < left_over ? even + 1 : even
      end

      # All that must be the same on every rank.
      def settings
        shuffling = @shuffle ? "seed: #{@seed}" : "shuffle: false"
        padding = @pad ? "pad: true" : "pad: false"
        "a Sampler of #{@count} rows (#{shuffling}, #{@drop_last ? "drop_last: true" : padding})"
      end

      def claim(topic, detail = "", share: nil, replaces: false)
        claimant = @local_id ? rank : communicator.local_ranks.first
        communicator.__send__(:claim, claimant, share || claimant, topic, settings + detail, replaces)
      end

      def checked_rank(rank)
        own = communicator.local_ranks
        return own.first if rank.nil? && own.size == 1
        return rank if rank.is_a?(Integer) && rank.between?(0, communicator.size - 1)

        raise ArgumentError, "rank: must say whose share this is, such as one of #{own}; got #{rank.inspect}"
      end

      def natural(number, what)
        return number if number.is_a?(Integer) && number >= 0

        raise ArgumentError, "#{what} must be an Integer from 0 up, got #{number.inspect}"
      end
    end
  end
end
