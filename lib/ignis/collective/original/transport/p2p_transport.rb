# frozen_string_literal: true

module Ignis
  module Collective
    module Transport
      # Copies between GPUs with peer access.
      class P2PTransport < Base
        include Copies

        BANDWIDTH_ESTIMATES, LATENCY_ESTIMATES = %i[bandwidth_gbps latency_us].map do |figure|
          Topology::INTERCONNECT_TYPES.slice(:nvlink, :pcie_p2p).transform_values { _1[figure].to_f }.freeze
        end

        def self.transport_type = :pcie_p2p

        def self.available?(src = 0, dst = src)
          super && [src, dst].all?(Integer) && Topology::Matrix.new([src, dst]).full_p2p_mesh?
        end

        attr_reader :interconnect_type, :estimated_bandwidth
        alias transport_type interconnect_type

        def initialize(src_device:, dst_device:, interconnect_type: :pcie_p2p, bandwidth_gbps: nil)
          super(src_device:, dst_device:)
          @interconnect_type = interconnect_type
          nominal = BANDWIDTH_ESTIMATES.fetch(interconnect_type) do
            raise ArgumentError, "Invalid interconnect type: #{interconnect_type}. Valid: #{BANDWIDTH_ESTIMATES.keys}"
          end
          @estimated_bandwidth = (bandwidth_gbps || nominal).to_f
        end
      end
    end
  end
end
