# frozen_string_literal: true

module Ignis
  module Collective
    class DataParallel
      # A Bucket of which each rank steps one range. Its gradients are reduce-scattered. Its parameters are views of a
      # flat tensor too, which is all-gathered in place.
      class ShardedBucket < Bucket
        SEALED = "This parameter belongs to a ShardedOptimizer, so after sync_gradients its grad is still this " \
                 "rank's own, not the mean. Use it before sync_gradients, or after that optimizer's step or " \
                 "zero_grad. To clip, call clip_grad_norm. For another optimizer, make a new DataParallel."

        # Whether the mean is in the shards, and waits for a step.
        attr_accessor :is_sealed

        # This rank's elements of each parameter, by name.
        attr_reader :pieces

        def initialize(parameters, communicator)
          super(parameters)
          @is_sealed = false
          @values = blank
          ::Torch.no_grad { parameters.values.zip(views_of(@values)) { |one, view| one.set!(view.copy!(one)) } }
          @first, @length = communicator.shard_range(@count, communicator.rank)
          @pieces = parameters.zip(@offsets).to_h { |(name, one), offset| [name, piece_of(one, offset)] }.compact
        end

        def touch = @is_sealed ? raise(Error, SEALED) : super

        def finish(correction, names)
          take_staged if @is_staged
          shard.mul!(correction.to_f) unless correction == 1
          @pieces.each { |name, piece| give_gradient(piece.tensor) if names.include?(name) && !piece.tensor.grad }
        end

        def means = [@shard].compact

        def zero_gradients
          gather_gradients if @flat || @parameters.values.any?(&:grad)
          @flat&.zero!
        end

        # Gives every rank the values that the others have stepped.
        def share_parameters(communicator) = communicator.all_gather(own_range(@values), into: @values)

        # Whether the parameters are still views of the flat tensor.
        def intact?
          size = @values.element_size
          @parameters.values.zip(@offsets).all? do |one, offset|
            one.numel.zero? || one._data_ptr == @values._data_ptr + (offset * size)
          end
        end

        private

        def own_range(flat) = flat.narrow(0, @first, @length)
        def shard = @shard ||= @values.new_zeros([@length])

        def piece_of(parameter, offset)
          first = [offset, @first].max
          length = [offset + parameter.numel, @first + @length].min - first
          OptimizerState::Piece.new(@values.narrow(0, first, length).detach, first - offset) if length.positive?
        end

        def give_gradient(tensor)
          offset = (tensor._data_ptr - @values._data_ptr) / @values.element_size
          tensor.grad = shard.narrow(0, offset - @first, tensor.numel).detach
        end

        def average(communicator, async)
          source, target = @is_staged ? [@staging, own_range(@staging)] : [@flat, shard]
          communicator.reduce_scatter(source, op: :avg, into: target, async:)
        end

        # The point of sharding is memory, so the staged copy is not kept. Its views would keep it until they are
        # collected.
        def take_staged
          shard.copy!(own_range(@staging))
          ResultGarbage.make_room(@count * @staging.element_size, @staging.cuda? ? 0 : :cpu)
          @staging = nil
        end
      end
      private_constant :ShardedBucket
    end
  end
end
