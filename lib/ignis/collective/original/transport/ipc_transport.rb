# frozen_string_literal: true

module Ignis
  module Collective
    module Transport
      # Shares Buffers, and GPU memory from +cudaMalloc+, between processes.
      class IPCTransport < Base
        include Handles

        BANDWIDTH_GBS = 25.0
        LATENCY_US = 10.0
        EXCHANGE_METHODS = %i[named_pipe shared_memory socket].freeze

        def self.transport_type = :cuda_ipc

        # It only says how the program carries handles.
        attr_reader :exchange_method

        def initialize(src_device:, dst_device:, exchange_method: :named_pipe)
          unless EXCHANGE_METHODS.include?(exchange_method)
            raise ArgumentError, "Invalid exchange method: #{exchange_method}. Valid: #{EXCHANGE_METHODS}"
          end

          super(src_device:, dst_device:)
          @exchange_method = exchange_method
        end
      end
    end
  end
end
