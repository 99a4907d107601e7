# frozen_string_literal: true

module Ignis
  module Collective
    module Algorithms
      # Cuts work into chunks, so that one is copied while another is reduced. Every collective does so by itself.
      class Pipeliner
        DEFAULT_CHUNK_SIZE = 512 << 10
        STATE_PENDING = :pending
        STATE_TRANSFERRING = :transferring
        STATE_COMPUTING = :computing
        STATE_COMPLETE = :complete
        PipelineStage = Struct.new(:chunk_id, :offset, :size, :state, keyword_init: true) # rubocop:disable Lint/StructNewOverride

        # The bytes, a power of two from 64 KiB to 4 MiB, that take the slower stage ten times a launch's 5 us.
        def self.optimal_chunk_size(bandwidth_gbps:, compute_gflops:, flops_per_element: 1.0, element_size: 4)
          given = [bandwidth_gbps, compute_gflops, flops_per_element, element_size]
          unless given.all? { |number| number.is_a?(Numeric) && number.real? && number.finite? && number.positive? }
            raise ArgumentError, "Expected positive numbers, got #{given}"
          end

          gbps = [bandwidth_gbps, compute_gflops.fdiv(flops_per_element) * element_size].min
          1 << Math.log2(gbps * 50_000).clamp(16, 22).round
        end

        attr_reader :chunk_size, :num_stages

        def initialize(chunk_size: DEFAULT_CHUNK_SIZE, num_stages: 2)
          @chunk_size = Common.natural(chunk_size, "chunk_size", 1)
          @num_stages = Common.natural(num_stages, "num_stages", 1)
        end

        # Calls <tt>transfer_fn.call(buffers, offset, size, stream)</tt> for each chunk, up to +num_stages+ ahead of its
        # <tt>reduce_fn.call(buffers, offset, size, dtype, op, stream)</tt>. Both get the same one of +streams+.
        def execute_pipelined(buffers:, total_size:, dtype:, op:, transfer_fn:, reduce_fn:, streams: nil)
          check_callable(transfer_fn:, reduce_fn:)
          stages = stages_of(total_size, Common.element_size(dtype))
          chunks = stages.zip((streams.is_a?(Array) ? streams : [streams]).cycle.first(stages.size))
          transfer = proc { |stage, stream| transfer_fn.call(buffers, stage.offset, stage.size, stream) }
          chunks.first(num_stages).each(&transfer)
          chunks.each do |stage, stream|
            reduce_fn.call(buffers, stage.offset, stage.size, dtype, op, stream)
            chunks[stage.chunk_id + num_stages]&.then(&transfer)
          end
          nil
        end

        # The engine chooses the chunks.
        def execute_pipelined_all_reduce(ring:, buffers:, total_size:, dtype:, op:, gpu_streams: nil)
          raise ArgumentError, "Expected an Algorithms::Ring, got #{ring.class}" unless ring.is_a?(Ring)

          ring.all_reduce(buffers:, sizes: Array.new(ring.n_gpus, total_size), dtype:, op:, streams: gpu_streams)
        end

        private

        def check_callable(**functions)
          name, wrong = functions.find { |_, function| !function.respond_to?(:call) }
          raise ArgumentError, "#{name} must respond to call, got #{wrong.class}" if name
        end

        # No element is split.
        def stages_of(total_size, element)
          Common.elements(total_size, element)
          step = [chunk_size / element, 1].max * element
          (0...total_size).step(step).with_index.map do |offset, chunk_id|
            PipelineStage.new(chunk_id:, offset:, size: [step, total_size - offset].min, state: STATE_PENDING)
          end
        end
      end
    end
  end
end
