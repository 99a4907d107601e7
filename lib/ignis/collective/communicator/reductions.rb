# frozen_string_literal: true

module Ignis
  module Collective
    class Communicator
      # The collectives that combine the ranks' tensors element by element.
      module Reductions
        include Arguments

        # Leaves the reduction of all the tensors in each of them. Returns +tensors+.
        def all_reduce(tensors, op: :sum, dtype: nil, algorithm: :auto, stream: nil, async: false)
          work = @engine.run(:all_reduce, per_rank(tensors), NONE, 0, op, dtype, nil, algorithm, stream, async)
          async ? result(work, async) { tensors } : tensors
        end

        # #all_reduce on a stream. The tensors are ready once the stream is.
        def all_reduce_async(tensors, stream: nil, op: :sum, dtype: nil, algorithm: :auto, async: false)
          raise ArgumentError, "Stream required for async operation" if stream.nil?

          all_reduce(tensors, op:, dtype:, algorithm:, stream:, async:)
        end

        # Reduces many tensors in place as one operation. +lists+ has an Array of tensors for each local rank;
        # the tensors of a list may differ in size and dtype. Returns +lists+.
        def all_reduce_many(lists, op: :sum, dtype: nil, algorithm: :auto, stream: nil, async: false)
          all = lists_per_rank(lists)
          tensors = all.flat_map { |list| exactly(all.first.size, list) }
          result(@engine.run(:all_reduce, tensors, NONE, 0, op, dtype, nil, algorithm, stream, async), async) { lists }
        end

        # Leaves the reduction in the root's tensor, and returns that, or nil in another process. The others stay
        # unchanged.
        def reduce(tensors, root: 0, op: :sum, dtype: nil, algorithm: :auto, stream: nil, async: false)
          inputs = per_rank(tensors)
          reduced = inputs[root % @local_size] if local?(check_rank(root))
          result(@engine.run(:reduce, inputs, NONE, root, op, dtype, nil, algorithm, stream, async), async) { reduced }
        end

        # Gives each rank its #shard_range of the reduction, in a new Buffer or in its tensor of +into+, which
        # may be that very range of its input. The inputs otherwise stay unchanged.
        def reduce_scatter(tensors, op: :sum, into: nil, dtype: nil, algorithm: :auto, stream: nil, async: false)
          inputs = per_rank(tensors)
          if size == 1 && !into
            return alone(inputs, dtype || Buffer.wrap(inputs.first).dtype, op, [algorithm, stream, async]) { tensors }
          end

          shards = into ? per_rank(into) : new_shards(inputs, dtype)
          outcome = @engine.run(:reduce_scatter, inputs, shards, 0, op, dtype, nil, algorithm, stream, async)
          result(outcome, async) { into || shaped_like(tensors, shards) }
        end

        private

        def new_shards(inputs, dtype)
          whole = view_of(inputs.first, dtype)
          local_ranks.zip(devices).map { |rank, device| buffer_like(whole, device, shard_range(whole.size, rank).last) }
        end
      end
      private_constant :Reductions
    end
  end
end
