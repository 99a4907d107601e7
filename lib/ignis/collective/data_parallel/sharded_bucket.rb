# frozen_string_literal: true

module Ignis
  module Collective
    class DataParallel
      # A Bucket of which each rank steps one range. Its parameters are views of a flat tensor, which is all-gathered in
      # place. Its gradients are laid out alike, and reduce-scattered.
      class ShardedBucket < Bucket
        # Each parameter starts at a multiple of this many elements, which keeps Torch's kernels aligned.
        ALIGNMENT = 64
        SEALED = "This parameter belongs to a ShardedOptimizer, so after sync_gradients its grad is still this " \
                 "rank's own, not the mean. Use it before sync_gradients, or after that optimizer's step or " \
                 "zero_grad. To clip, call clip_grad_norm. For another optimizer, make a new DataParallel."

        # Whether the mean is in the shards, and waits for a step.
        attr_writer :is_sealed

        def initialize(parameters)
          super
          @is_sealed = false
          @scratch = {}
          lay_out_values
        end

        # Takes the range of that rank, before any other call. Returns its elements of each parameter, by name.
        def cut(rank, size)
          @first, @length = Native.shard_range(@count, size, rank)
          @shard = @mean = nil
          @pieces = @parameters.zip(@offsets).to_h { |(name, one), offset| [name, piece_of(one, offset)] }.compact
        end

        def touch = @is_sealed ? raise(Error, SEALED) : super

        # Sealed or not. Each may be nil.
        def own_gradients = @parameters.values.map { |one| ::Torch::Tensor.instance_method(:grad).bind_call(one) }

        # With the +scratch+ that several buckets share, which has a tensor by dtype, it waits for the call.
        def start(communicator, factor, wire, scratch = nil)
          @is_sealed = false
          source = flat_gradients(factor, dtype_on(wire), scratch || @scratch)
          @mean = source.dtype == @dtype ? shard : own_range(source)
          communicator.reduce_scatter(source, op: :avg, into: @mean, async: scratch.nil?)
        end

        def finish(correction, names)
          shard.copy!(@mean) unless @mean.equal?(shard)
          shard.mul!(correction.to_f) unless correction == 1
          @pieces.each { |name, piece| give_gradient(piece.tensor) if names.include?(name) && !piece.tensor.grad }
        end

        # Whether it has been averaged since it was cut, without which no step changes it.
        def trained? = !@shard.nil?

        def means = @pieces.values.filter_map { |piece| piece.tensor.grad }

        # Torch refuses +detach!+ on a view.
        def zero_gradients
          @parameters.values.filter_map(&:grad).each { |one| (one.requires_grad? ? one.detach! : one).zero! }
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

        def lay_out_values
          @count = 0
          @offsets = @parameters.values.map do |one|
            offset = @count + (-@count % ALIGNMENT)
            @count = offset + one.numel
            offset
          end
          @values = zeros(@dtype)
          ::Torch.no_grad { @parameters.values.zip(views_of(@values)) { |one, view| one.set!(view.copy!(one)) } }
        end

        def views_of(flat)
          @parameters.values.zip(@offsets).map { |one, offset| flat.narrow(0, offset, one.numel).view(one.shape) }
        end

        # A large parameter has a bucket to itself and needs no copy, so scratch stays small.
        def flat_gradients(factor, dtype, scratch)
          gradients = read_gradients
          is_flat = gradients.size == 1 && dtype == @dtype && ready?(gradients.first, factor, dtype)
          return gradients.first.view([-1]) if is_flat

          scratch.delete(dtype) if scratch[dtype] && scratch[dtype].numel < @count
          flat = (scratch[dtype] ||= zeros(dtype)).narrow(0, 0, @count)
          gradients.zip(views_of(flat)) { |gradient, view| stage(gradient, factor, view) }
          flat
        end

        def zeros(dtype) = Adapters::Torch.empty([@count], dtype, @device).zero!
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
      end
      private_constant :ShardedBucket
    end
  end
end
