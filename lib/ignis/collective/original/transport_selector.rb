# frozen_string_literal: true

module Ignis
  module Collective
    # Says how bytes travel between each pair of some GPUs.
    class TransportSelector
      # The original gem's transports, best first. Within one process, a pair takes +:nvlink+, +:pcie_p2p+ or
      # +:host_staged+.
      TRANSPORT_PRIORITY = %i[nvlink pcie_p2p cuda_vmm_ipc cuda_ipc host_staged rio_network tcp].freeze

      TRANSPORT_CLASSES = { nvlink: Transport::P2PTransport, pcie_p2p: Transport::P2PTransport,
                            cuda_vmm_ipc: Transport::IPCTransport, cuda_ipc: Transport::IPCTransport,
                            host_staged: nil, rio_network: nil, tcp: nil }.freeze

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

      # A new Transport::P2PTransport or Transport::HostStagedTransport, which is ready if the GPUs are this machine's.
      # Nil from a GPU to itself, where nothing travels.
      def select_transport(src, dst)
        unknown = [src, dst] - device_ids
        raise TopologyError, "GPU #{unknown.first.inspect} is not one of #{device_ids.uniq}" unless unknown.empty?

        path = topology.matrix.path(src, dst) or return
        @matrix ? transport_for(path) : transport_for(path).initialize!
      end

      def optimal_ring_order = topology.optimal_ring_order

      def performance_summary
        paths = topology.matrix.paths.values
        { total_paths: paths.size, transports: paths.map(&:interconnect_type).tally,
          min_bandwidth_gbps: paths.map(&:bandwidth_gbps).min, ring_order: optimal_ring_order }
      end

      def inspect = "#<#{self.class} device_ids=#{device_ids} ready=#{ready?}>"
      alias to_s inspect

      private

      def transport_for(path)
        ends = { src_device: path.src_device, dst_device: path.dst_device }
        return Transport::HostStagedTransport.new(**ends) unless TRANSPORT_CLASSES[path.interconnect_type]

        link = { interconnect_type: path.interconnect_type, bandwidth_gbps: path.bandwidth_gbps }
        Transport::P2PTransport.new(**ends, **link)
      end
    end
  end
end
