# frozen_string_literal: true

module Ignis
  module Collective
    # Says how bytes travel between each pair of some GPUs.
    class TransportSelector
      # The original gem's transports, best first. Within one process, a pair takes +:nvlink+, +:pcie_p2p+ or
      # +:host_staged+.
      TRANSPORT_PRIORITY = %i[nvlink pcie_p2p cuda_vmm_ipc cuda_ipc host_staged rio_network tcp].freeze

      Choice = Struct.new(:src_device, :dst_device, :transport_type, :estimated_bandwidth, :estimated_latency) do
        def to_s = "#{transport_type} from GPU #{src_device} to GPU #{dst_device}"
        def inspect = "#<transport #{self}>"
      end
      private_constant :Choice

      attr_reader :device_ids

      # A +matrix+, such as a parsed one, stands in for this machine.
      def initialize(device_ids, matrix: nil)
        @device_ids = matrix ? GpuIds.shape(device_ids) : GpuIds.check(device_ids)
        @matrix = matrix
        @topology = nil
        @ready = false
      end

      def initialize!
        topology
        @ready = true
        self
      end

      def destroy!
        @topology = nil
        @ready = false
        nil
      end

      def ready? = @ready

      # A Topology::Detector.
      def topology
        @topology ||= Topology::Detector.new(device_ids:, matrix: @matrix)
      end

      # An object with +transport_type+, +estimated_bandwidth+ (GB/s), +estimated_latency+ (microseconds),
      # +src_device+ and +dst_device+. Nil from a GPU to itself, where nothing travels.
      def select_transport(src, dst)
        unknown = [src, dst] - device_ids
        raise TopologyError, "GPU #{unknown.first.inspect} is not one of #{device_ids.uniq}" unless unknown.empty?

        path = topology.matrix.path(src, dst)
        path && Choice.new(src, dst, path.interconnect_type, path.bandwidth_gbps.to_f, path.latency_us.to_f).freeze
      end

      def optimal_ring_order = topology.optimal_ring_order

      def performance_summary
        paths = topology.matrix.paths.values
        { total_paths: paths.size, transports: paths.map(&:interconnect_type).tally,
          min_bandwidth_gbps: paths.map(&:bandwidth_gbps).min, ring_order: optimal_ring_order }
      end

      def inspect = "#<#{self.class} device_ids=#{device_ids} ready=#{ready?}>"
      alias to_s inspect
    end
  end
end
