# frozen_string_literal: true

module Ignis
  module Collective
    class Communicator
      # The collectives that move tensors without changing a bit.
      module Moves
        # Copies the root's +tensor+ to every rank. Returns a Buffer a local rank: a view of +tensor+ for the
        # root, and new ones for the rest.
        def broadcast(tensor, root: 0, dtype: nil, algorithm: :auto, stream: nil)
          check_rank(root)
          @engine.check_started
          view, = Tensor.views([tensor], dtype, nil)
          copies = local_ranks.zip(devices).map { |rank, device| rank == root ? view : buffer_like(view, device) }
          sources = copies.dup.fill(tensor, root, 1)
          broadcast!(sources, root:, dtype:, algorithm:, stream:)
          size == 1 ? sources : copies
        end

        # Overwrites every rank's tensor with the root's. Returns +tensors+.
        def broadcast!(tensors, root: 0, dtype: nil, algorithm: :auto, stream: nil)
          @engine.run(:broadcast, per_rank(tensors), Arguments::NONE, check_rank(root), :sum, dtype, nil, algorithm,
                      stream)
          tensors
        end

        # Gives every rank all the tensors, whose sizes may differ. Returns an Array of Buffers for each local
        # rank, or +into+ with the concatenation in each. A rank's tensor may be its own range of its +into+.
        def all_gather(tensors, into: nil, dtype: nil, algorithm: :auto, stream: nil)
          inputs = per_rank(tensors)
          return shaped_like(tensors, [alone(inputs, dtype, :sum, algorithm, stream)]) if size == 1 && !into

          outputs = into ? per_rank(into) : new_copies(views_of(inputs, dtype))
          @engine.run(:all_gather, inputs, outputs, 0, :sum, dtype, nil, algorithm, stream)
          into || shaped_like(tensors, outputs.each_slice(size).to_a)
        end

        # Moves <tt>send[src][dst]</tt> to <tt>recv[dst][src]</tt>: +chunk_size+ bytes of each, or else all of
        # it. Returns nil, or without +recv+ new Buffers in its place.
        def all_to_all(send, recv = nil, chunk_size: nil, dtype: nil, algorithm: :auto, stream: nil)
          inputs = flatten_pairs(send)
          outputs = recv ? flatten_pairs(recv) : new_transpose(views_of(inputs, dtype, chunk_size))
          @engine.run(:all_to_all, inputs, outputs, 0, :sum, dtype, chunk_size, algorithm, stream)
          return if recv

          bare_list?(send) ? outputs : outputs.each_slice(size).to_a
        end

        # Returns a copy of every rank's tensor, on the root's device. Their sizes may differ.
        def gather(tensors, root: 0, dtype: nil, algorithm: :auto, stream: nil)
          inputs = per_rank(tensors)
          device = devices[check_rank(root)]
          outputs = views_of(inputs, dtype).map { |view| buffer_like(view, device) }
          @engine.run(:gather, inputs, outputs, root, :sum, dtype, nil, algorithm, stream)
          outputs
        end

        # Gives each rank a copy of its one of +parts+, which are on the root's device and may differ in size.
        # Returns a Buffer a local rank.
        def scatter(parts, root: 0, dtype: nil, algorithm: :auto, stream: nil)
          check_rank(root)
          outputs = views_of(exactly(size, parts), dtype).zip(devices).map { |view, device| buffer_like(view, device) }
          @engine.run(:scatter, parts, outputs, root, :sum, dtype, nil, algorithm, stream)
          outputs
        end

        private

        def new_copies(views) = devices.flat_map { |device| views.map { |view| buffer_like(view, device) } }

        def flatten_pairs(lists) = lists_per_rank(lists).flat_map { |list| exactly(size, list) }

        def new_transpose(views)
          views.each_slice(size).to_a.transpose.zip(devices).flat_map do |incoming, device|
            incoming.map { |view| buffer_like(view, device) }
          end
        end
      end
      private_constant :Moves
    end
  end
end
