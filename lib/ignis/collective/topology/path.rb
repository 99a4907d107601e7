# frozen_string_literal: true

module Ignis
  module Collective
    module Topology
      # The link from one GPU to another. +performance_rank+ is 0 for NVLink, and grows with the PCIe distance.
      class Path
        attr_reader :src_device, :dst_device, :interconnect_type, :performance_rank, :p2p_supported, :native_atomics,
                    :bandwidth_gbps, :latency_us

        def initialize(src_device:, dst_device:, interconnect_type:, performance_rank:, p2p_supported:,
                       native_atomics: false, bandwidth_gbps: nil)
          nominal = INTERCONNECT_TYPES.fetch(interconnect_type) do
            raise ArgumentError, "Invalid interconnect type: #{interconnect_type}. Valid: #{INTERCONNECT_TYPES.keys}"
          end
          @src_device = src_device
          @dst_device = dst_device
          @interconnect_type = interconnect_type
          @performance_rank = performance_rank
          @p2p_supported = p2p_supported
          @native_atomics = native_atomics
          @bandwidth_gbps = bandwidth_gbps || nominal[:bandwidth_gbps]
          @latency_us = nominal[:latency_us]
        end

        def to_s = "GPU #{src_device} -> GPU #{dst_device}: #{interconnect_type}, #{bandwidth_gbps.round} GB/s"
        def inspect = "#<#{self.class} #{self}>"
      end
    end
  end
end
