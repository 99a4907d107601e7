# frozen_string_literal: true

module Ignis
  module Collective
    module Algorithms
      # What both trees do. Entry +r+ of each list is rank +r+'s. The calls return nil.
      module Rooted
        attr_reader :gpu_ids, :transport_selector, :n_gpus

        def initialize(gpu_ids:, transport_selector:)
          @gpu_ids = Common.ids(gpu_ids)
          @transport_selector = transport_selector
          @n_gpus = gpu_ids.size
        end

        # Copies +size+ bytes of +buffer+ to all the +buffers+. The root's may be +buffer+ itself, or nil.
        def broadcast(buffer:, buffers:, size:, root:, streams:)
          Common.rank(root, n_gpus)
          buffers = buffers.dup.fill(buffer, root, 1) if buffers.is_a?(Array) && root < buffers.size && !buffers[root]
          tensors = Common.views(buffers, size, :uint8, n_gpus)
          broadcast = lambda do |list|
            Common.communicator(tensors).broadcast!(list, root:, algorithm:, stream: Common.stream(streams))
          end
          # An empty call raises what the real one would, before the root's buffer is written.
          broadcast.call(tensors.map { |tensor| tensor.slice(0, 0) }) unless buffers[root].equal?(buffer)
          Common.copy(tensors[root], Common.view(buffer, size), streams.is_a?(Array) ? streams[root] : streams)
          broadcast.call(tensors)
          nil
        end

        # Only the root's buffer changes.
        def reduce(buffers:, sizes:, dtype:, op:, root:, streams:)
          tensors = Common.views(buffers, sizes, dtype, n_gpus)
          Common.communicator(tensors).reduce(tensors, root:, **Common.reducing(algorithm, dtype, op, streams))
          nil
        end
      end
    end
  end
end
