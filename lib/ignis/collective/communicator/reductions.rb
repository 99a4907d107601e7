# frozen_string_literal: true

module Ignis
  module Collective
    class Communicator
      # The collectives that combine the ranks' tensors element by element.
      module Reductions
        # Leaves the reduction of all the tensors in each of them. Returns +tensors+.
        def all_reduce(tensors, op: :sum, dtype: nil, algorithm: :auto, stream: nil)
          @engine.run(:all_reduce, per_rank(tensors), Arguments::NONE, 0, op, dtype, nil, algorithm, stream)
          tensors
        end

        # #all_reduce on a stream. The tensors are ready once the stream is.
        def all_reduce_async(tensors, stream: nil, op: :sum, dtype: nil, algorithm: :auto)
          raise ArgumentError, "Stream required for async operation" if stream.nil?

          all_reduce(tensors, op:, dtype:, algorithm:, stream:)
        end

        # Reduces many tensors in place as one operation. +lists+ has an Array of tensors for each local rank;
        # the tensors of a list may differ in size and dtype. Returns +lists+.
        def all_reduce_many(lists, op: :sum, dtype: nil, algorithm: :auto, stream: nil)
          all = lists_per_rank(lists)
          tensors = all.flat_map { |list| exactly(all.first.size, list) }
          @engine.run(:all_reduce, tensors, Arguments::NONE, 0, op, dtype, nil, algorithm, stream)
          lists
        end

        # Leaves the reduction in the root's tensor, and returns that. The others stay unchanged.
        def reduce(tensors, root: 0, op: :sum, dtype: nil, algorithm: :auto, stream: nil)
          inputs = per_rank(tensors)
          @engine.run(:reduce, inputs, Arguments::NONE, check_rank(root), op, dtype, nil, algorithm, stream)
          inputs[root]
        end

        # Gives each rank its #shard_range of the reduction, in a new Buffer or in its tensor of +into+, which
        # may be that very range of its input. The inputs otherwise stay unchanged.
        def reduce_scatter(tensors, op: :sum, into: nil, dtype: nil, algorithm: :auto, stream: nil)
          inputs = per_rank(tensors)
          return alone(tensors, dtype || Buffer.wrap(inputs.first).dtype, op, algorithm, stream) if size == 1 && !into

          shards = into ? per_rank(into) : new_shards(inputs, dtype)
          @engine.run(:reduce_scatter, inputs, shards, 0, op, dtype, nil, algorithm, stream)
          into || shaped_like(tensors, shards)
        end

        private

        def new_shards(inputs, dtype)
          whole, = views_of(inputs.first(1), dtype)
          local_ranks.zip(devices).map { |rank, device| buffer_like(whole, device, shard_range(whole.size, rank).last) }
        end
      end
      private_constant :Reductions
    end
  end
end
