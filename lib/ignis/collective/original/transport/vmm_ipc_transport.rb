# frozen_string_literal: true

module Ignis
  module Collective
    module Transport
      # Shares Buffers between processes. On a GPU they are virtual memory, which outlives its exporter.
      class VMMIPCTransport < Base
        include Handles

        def self.transport_type = :cuda_vmm_ipc
      end
    end
  end
end
