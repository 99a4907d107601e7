# frozen_string_literal: true

module Ignis
  module Collective
    module Algorithms
      # The ring. Entry +r+ of each list is rank +r+'s. The calls return nil.
      class Ring
        ChunkInfo = Struct.new(:chunk_id, :dst_rank, :offset, :size, :src_rank, keyword_init: true) # rubocop:disable Lint/StructNewOverride

        attr_reader :ring_order, :transport_selector, :n_gpus

        def initialize(ring_order:, transport_selector:)
          @ring_order = Common.ids(ring_order)
          @transport_selector = transport_selector
          @n_gpus = ring_order.size
        end

        def all_reduce(buffers:, sizes:, dtype:, op:, streams:)
          tensors = Common.views(buffers, sizes, dtype, n_gpus)
          Common.communicator(tensors).all_reduce(tensors, **Common.reducing(:ring, dtype, op, streams))
          nil
        end

        # Leaves chunk +r+ of #chunk_layout reduced in buffer +r+.
        def scatter_reduce_only(buffers:, sizes:, dtype:, op:, streams:)
          tensors = Common.views(buffers, sizes, dtype, n_gpus)
          scatter(tensors, tensors.zip(shards_of(tensors)).map { |whole, range| whole.slice(*range) }, op, streams)
        end

        # Puts that chunk at the start of result buffer +r+.
        def reduce_scatter(buffers:, result_buffers:, sizes:, dtype:, op:, streams:)
          tensors = Common.views(buffers, sizes, dtype, n_gpus)
          lengths = shards_of(tensors).map { |_, count| count * Common.element_size(dtype) }
          scatter(tensors, Common.views(result_buffers, lengths, dtype, n_gpus), op, streams)
        end

        # Each of +recv_buffers+ gets the concatenation.
        def all_gather_standalone(send_buffers:, recv_buffers:, send_sizes:, streams:)
          tensors = Common.views(send_buffers, send_sizes, :uint8, n_gpus)
          into = Common.views(recv_buffers, tensors.sum(&:nbytes), :uint8, n_gpus)
          Common.communicator(tensors).all_gather(tensors, into:, algorithm: :ring, stream: Common.stream(streams))
          nil
        end

        def calculate_chunk_size(total_size) = Native.shard_range(Common.natural(total_size, "A size"), n_gpus, 0).last

        # For each rank, its chunk's offset and length in bytes, and then in elements.
        def chunk_layout(total_bytes, elem_size)
          count = Common.elements(total_bytes, elem_size)
          Array.new(n_gpus) { |rank| Native.shard_range(count, n_gpus, rank) }
               .map { |offset, length| [offset * elem_size, length * elem_size, offset, length] }
        end

        private

        def shards_of(tensors) = tensors.map.with_index { |whole, rank| Native.shard_range(whole.size, n_gpus, rank) }

        def scatter(tensors, into, op, streams)
          options = Common.reducing(:ring, into.first.dtype, op, streams)
          Common.communicator(tensors).reduce_scatter(tensors, into:, **options)
          nil
        end
      end
    end
  end
end
