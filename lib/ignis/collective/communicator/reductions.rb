# frozen_string_literal: true

module Ignis
  module Collective
    class Communicator
      # The collectives that combine the ranks' tensors element by element. Each takes +scale:+, a factor that a float
      # result is multiplied by before it is rounded.
      module Reductions
        include Arguments
        include Results

        # Leaves the reduction of all the tensors in each of them, or else in each of +into+. Returns those.
        def all_reduce(tensors, op: :sum, into: nil, scale: nil, dtype: nil, algorithm: :auto, stream: nil,
                       async: false)
          Blockless.refuse(__method__) if block_given?
          return tensors if !async && !into && scale.nil? && @engine.fast_path(tensors, op, dtype, algorithm, stream)

          reduce_all(tensors, into, [op, scale, dtype, algorithm, stream, async])
        end

        # #all_reduce on a stream. The result is ready once the stream is.
        def all_reduce_async(tensors, stream: nil, op: :sum, into: nil, scale: nil, dtype: nil, algorithm: :auto,
                             async: false)
          Blockless.refuse(__method__) if block_given?
          raise ArgumentError, "Stream required for async operation" if stream.nil?
          # It does not call #all_reduce, whose fast path does not tell Refusals how the call has ended.
          return tensors if !async && !into && scale.nil? && @engine.fast_path(tensors, op, dtype, algorithm, stream)

          reduce_all(tensors, into, [op, scale, dtype, algorithm, stream, async])
        end

        # Reduces many tensors as one operation. +lists+ has an Array of tensors for each local rank; the tensors of a
        # list may differ in size and dtype. The results replace them, or go to +into+. Returns those.
        def all_reduce_many(lists, op: :sum, into: nil, scale: nil, dtype: nil, algorithm: :auto, stream: nil,
                            async: false)
          Blockless.refuse(__method__) if block_given?
          all = lists_per_rank(lists)
          inputs = all.flat_map { |list| exactly(all.first.size, list) }
          outputs = into ? lists_per_rank(into).flat_map { |list| exactly(all.first.size, list) } : NONE
          outcome = combine(:all_reduce, inputs, outputs, 0, [op, scale, dtype, algorithm, stream, async])
          result(outcome, async) { into || lists }
        end

        # Leaves the reduction in the root's tensor, or else in +into+, and returns that. The other tensors stay
        # unchanged. Another process ignores +into+, and gets nil.
        def reduce(tensors, root: 0, op: :sum, into: nil, scale: nil, dtype: nil, algorithm: :auto, stream: nil,
                   async: false)
          Blockless.refuse(__method__) if block_given?
          inputs = per_rank(tensors)
          reduced = of_root(into || inputs, root) if local?(check_rank(root))
          outputs = into && local?(root) ? [reduced] : NONE
          outcome = combine(:reduce, inputs, outputs, root, [op, scale, dtype, algorithm, stream, async])
          result(outcome, async) { reduced }
        end

        # Gives each rank its #shard_range of the reduction, in a new tensor or in its one of +into+, which
        # may be that very range of its input. The inputs otherwise stay unchanged.
        def reduce_scatter(tensors, op: :sum, into: nil, scale: nil, dtype: nil, algorithm: :auto, stream: nil,
                           async: false)
          Blockless.refuse(__method__) if block_given?
          inputs = per_rank(tensors)
          if !into && scale.nil? && returns_input?(inputs, algorithm)
            return alone(inputs, op, [dtype || Buffer.wrap(inputs.first).dtype, algorithm, stream, async]) { tensors }
          end

          shards = into ? per_rank(into) : new_shards(inputs, dtype, stream)
          outcome = combine(:reduce_scatter, inputs, shards, 0, [op, scale, dtype, algorithm, stream, async])
          result(outcome, async) { into || shaped_like(tensors, shards) }
        end

        private

        # +options+ are the op, scale, dtype, algorithm, stream and async.
        def reduce_all(tensors, into, options)
          outcome = combine(:all_reduce, per_rank(tensors), into ? per_rank(into) : NONE, 0, options)
          result(outcome, options.last) { into || tensors }
        end

        # Makes a call that fills +outputs+, or else works in place. +options+ are as for #reduce_all.
        def combine(kind, inputs, outputs, root, options)
          outcome = recipient.reduce(kind, inputs, outputs, root, *options)
          GradientGuard.cover(outputs, inputs)
          outcome
        end

        def new_shards(inputs, dtype, stream)
          @engine.check_may_allocate(stream)
          whole = view_of(inputs.first, dtype)
          local_ranks.zip(devices, inputs).map do |rank, device, input|
            count = shard_range(whole.size, rank).last
            maker = Adapters.maker_of(input)
            blank(maker, maker && rows_of(maker.shape(input), whole.size, count), count, whole.dtype, device)
          end
        end

        # A shard keeps all but the first dimension if every rank's is whole rows.
        def rows_of(shape, total, count)
          row = shape.drop(1).inject(1, :*)
          [count / row, *shape.drop(1)] if row.positive? && (shard_range(total, 0).last % row).zero?
        end
      end
      private_constant :Reductions
    end
  end
end
