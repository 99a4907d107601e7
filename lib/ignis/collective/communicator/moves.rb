# frozen_string_literal: true

module Ignis
  module Collective
    class Communicator
      # The collectives that move tensors without changing a bit.
      module Moves
        include Arguments

        # Copies the root's +tensor+ to every rank. Returns a Buffer a local rank: a view of +tensor+ for the
        # root, and new ones for the rest. In another process, +tensor+ is overwritten and its view comes first.
        def broadcast(tensor, root: 0, dtype: nil, algorithm: :auto, stream: nil, async: false)
          given = local?(check_rank(root)) ? root % @local_size : 0
          view = view_of(tensor, dtype)
          copies = devices.map.with_index { |device, index| index == given ? view : buffer_like(view, device) }
          sources = copies.dup.fill(tensor, given, 1)
          outcome = @engine.run(:broadcast, sources, NONE, root, :sum, dtype, nil, algorithm, stream, async)
          result(outcome, async) { size == 1 ? sources : copies }
        end

        # Overwrites every rank's tensor with the root's. Returns +tensors+.
        def broadcast!(tensors, root: 0, dtype: nil, algorithm: :auto, stream: nil, async: false)
          inputs = per_rank(tensors)
          outcome = @engine.run(:broadcast, inputs, NONE, check_rank(root), :sum, dtype, nil, algorithm, stream, async)
          result(outcome, async) { tensors }
        end

        # Gives every rank all the tensors, whose sizes may differ. Returns an Array of Buffers for each local
        # rank, or +into+ with the concatenation in each. A rank's tensor may be its own range of its +into+.
        def all_gather(tensors, into: nil, dtype: nil, algorithm: :auto, stream: nil, async: false)
          inputs = per_rank(tensors)
          if size == 1 && !into
            return alone(inputs, dtype, :sum, [algorithm, stream, async]) { shaped_like(tensors, [inputs]) }
          end

          outputs = per_rank(into) if into
          outcome = @engine.run(:all_gather, inputs, outputs, 0, :sum, dtype, nil, algorithm, stream, async)
          result(outcome, async) { |made| into || shaped_like(tensors, made.each_slice(size).to_a) }
        end

        # Moves <tt>send[src][dst]</tt> to <tt>recv[dst][src]</tt>: +chunk_size+ bytes of each, or else all of
        # it. Returns nil, or without +recv+ new Buffers in its place.
        def all_to_all(send, recv = nil, chunk_size: nil, dtype: nil, algorithm: :auto, stream: nil, async: false)
          inputs = flatten_pairs(send)
          outputs = flatten_pairs(recv) if recv
          bare = bare_list?(send)
          outcome = @engine.run(:all_to_all, inputs, outputs, 0, :sum, dtype, chunk_size, algorithm, stream, async)
          result(outcome, async) { |made| (bare ? made : made.each_slice(size).to_a) unless recv }
        end

        # Returns a copy of every rank's tensor on the root's device, or nil in another process. Their sizes may
        # differ.
        def gather(tensors, root: 0, dtype: nil, algorithm: :auto, stream: nil, async: false)
          inputs = per_rank(tensors)
          outcome = @engine.run(:gather, inputs, nil, check_rank(root), :sum, dtype, nil, algorithm, stream, async)
          result(outcome, async) { |made| made if local?(root) }
        end

        # Gives each rank a copy of its one of +parts+, which are on the root's device and may differ in size.
        # Another process's +parts+ are ignored. Returns a Buffer a local rank.
        def scatter(parts, root: 0, dtype: nil, algorithm: :auto, stream: nil, async: false)
          inputs = local?(check_rank(root)) ? exactly(size, parts) : NONE
          result(@engine.run(:scatter, inputs, nil, root, :sum, dtype, nil, algorithm, stream, async), async, &:itself)
        end

        private

        def flatten_pairs(lists) = lists_per_rank(lists).flat_map { |list| exactly(size, list) }
      end
      private_constant :Moves
    end
  end
end
