# frozen_string_literal: true

module Ignis
  module Collective
    class Communicator
      # The collectives that move tensors without changing a bit.
      module Moves
        include Arguments
        include Results

        # Copies the root's +tensor+ to every rank. Returns a Buffer a local rank: a view of +tensor+ for the
        # root, and new ones for the rest. In another process, +tensor+ is overwritten and its view comes first.
        # A Torch or Numo tensor stands for its view itself, and the others are of its kind.
        # With +into+, the copies go there instead, and another process ignores +tensor+. Returns +into+.
        def broadcast(tensor, root: 0, into: nil, dtype: nil, algorithm: :auto, stream: nil, async: false)
          Blockless.refuse(__method__) if block_given?
          return broadcast_into(tensor, into, check_rank(root), [dtype, algorithm, stream, async]) if into

          given = local?(check_rank(root)) ? local_index(root) : 0
          @engine.check_may_allocate(stream)
          copies = with_copies(tensor, given, dtype)
          sources = copies.dup.fill(tensor, given, 1)
          outcome = recipient.transfer(:broadcast, sources, NONE, root, nil, dtype, algorithm, stream, async)
          GradientGuard.cover(copies.reject.with_index { |_, index| index == given }, [tensor])
          result(outcome, async) { size == 1 ? sources : copies }
        end

        # Overwrites every rank's tensor with the root's. Returns +tensors+.
        def broadcast!(tensors, root: 0, dtype: nil, algorithm: :auto, stream: nil, async: false)
          Blockless.refuse(__method__) if block_given?
          inputs = per_rank(tensors)
          outcome = recipient.transfer(:broadcast, inputs, NONE, check_rank(root), nil, dtype, algorithm, stream, async)
          result(outcome, async) { tensors }
        end

        # Gives every rank all the tensors, whose sizes may differ. Returns an Array of copies for each local
        # rank, or +into+ with the concatenation in each. A rank's tensor may be its own range of its +into+.
        def all_gather(tensors, into: nil, dtype: nil, algorithm: :auto, stream: nil, async: false)
          Blockless.refuse(__method__) if block_given?
          inputs = per_rank(tensors)
          options = [dtype, algorithm, stream, async]
          return gather_into(inputs, into, options) if into
          return alone(inputs, :sum, options) { shaped_like(tensors, [inputs]) } if returns_input?(inputs, algorithm)

          copying(:all_gather, inputs, 0, nil, options) { |made| shaped_like(tensors, made.each_slice(size).to_a) }
        end

        # Moves <tt>send[src][dst]</tt> to <tt>recv[dst][src]</tt>: +chunk_size+ bytes of each, or else all of
        # it. Returns nil, or without +recv+ new tensors in its place. +into+ is a +recv+ that is returned.
        def all_to_all(send, recv = nil, into: nil, chunk_size: nil, dtype: nil, algorithm: :auto, stream: nil,
                       async: false)
          Blockless.refuse(__method__) if block_given?
          raise ArgumentError, "Give the tensors that receive once: as recv or as into:" if recv && into

          inputs = flatten_pairs(send)
          options = [dtype, algorithm, stream, async]
          if (outputs = recv || into)
            outcome = move(:all_to_all, inputs, flatten_pairs(outputs), 0, chunk_size, options)
            result(outcome, async) { into }
          else
            bare = bare_list?(send)
            copying(:all_to_all, inputs, 0, chunk_size, options) { |made| bare ? made : made.each_slice(size).to_a }
          end
        end

        # Returns a copy of every rank's tensor on the root's device: new ones, or +into+. Their sizes may differ.
        # Another process ignores +into+, and gets nil.
        def gather(tensors, root: 0, into: nil, dtype: nil, algorithm: :auto, stream: nil, async: false)
          Blockless.refuse(__method__) if block_given?
          inputs = per_rank(tensors)
          options = [dtype, algorithm, stream, async]
          is_root = local?(check_rank(root))
          into ||= NONE if open_group && !is_root
          return copying(:gather, inputs, root, nil, options) { |made| made if is_root } unless into

          outputs = is_root ? exactly(size, into) : NONE
          result(move(:gather, inputs, outputs, root, nil, options), async) { into if is_root }
        end

        # Gives each rank a copy of its one of +parts+, which are on the root's device and may differ in size.
        # Another process's +parts+ are ignored. Returns a new tensor a local rank, or +into+.
        def scatter(parts, root: 0, into: nil, dtype: nil, algorithm: :auto, stream: nil, async: false)
          Blockless.refuse(__method__) if block_given?
          inputs = local?(check_rank(root)) ? exactly(size, parts) : NONE
          options = [dtype, algorithm, stream, async]
          return copying(:scatter, inputs, root, nil, options, &:itself) unless into

          result(move(:scatter, inputs, per_rank(into), root, nil, options), async) { into }
        end

        private

        # To the engine, every rank but the root receives in its input.
        def broadcast_into(tensor, into, root, options)
          inputs = per_rank(into).dup
          outputs = local?(root) ? [of_root(inputs, root)] : NONE
          inputs[local_index(root)] = of_root(tensor, root) if local?(root)
          outcome = recipient.transfer(:broadcast, inputs, outputs, root, nil, *options)
          GradientGuard.cover(per_rank(into), inputs)
          result(outcome, options.last) { into }
        end

        def gather_into(inputs, into, options)
          result(move(:all_gather, inputs, per_rank(into), 0, nil, options), options.last) { into }
        end

        def with_copies(tensor, given, dtype)
          maker = Adapters.maker_of(tensor)
          return [tensor] if maker && @local_size == 1

          view = view_of(tensor, dtype)
          devices.map.with_index do |device, index|
            next maker ? tensor : view if index == given

            blank(maker, maker&.shape(tensor), view.size, view.dtype, device)
          end
        end

        def flatten_pairs(lists) = lists_per_rank(lists).flat_map { |list| exactly(size, list) }
      end
      private_constant :Moves
    end
  end
end
