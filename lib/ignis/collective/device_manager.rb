# frozen_string_literal: true

module Ignis
  module Collective
    # A set of GPUs: what they are, how they are wired, and the peer access between them.
    class DeviceManager
      # One GPU. +total_memory+ is in bytes, and +compute_capability+ is a String such as "9.0".
      Device = Struct.new(:index, :name, :uuid, :pci_bus_id, :total_memory, :compute_capability, :multiprocessors) do
        def to_s = "GPU #{index}: #{name}, #{total_memory >> 20} MiB, compute capability #{compute_capability}"
        def inspect = "#<#{self.class} #{self}>"
      end

      # +devices+ maps each id to a {Device}. +topology+ is a Topology::Detector, once it is detected.
      attr_reader :device_ids, :devices, :p2p_access_enabled, :topology

      # +device_ids+ defaults to every GPU.
      def initialize(device_ids: nil)
        @device_ids = GpuIds.check(device_ids || GpuIds.all)
        @devices = @device_ids.to_h { |id| [id, describe(id)] }.freeze
        @p2p_access_enabled = {}
        @topology = nil
        @ready = false
      end

      def initialize!
        detect_topology! unless ready?
        @ready = true
        self
      end

      def destroy!
        disable_all_p2p_access!
        @topology = nil
        @ready = false
        nil
      end

      def ready? = @ready
      def size = device_ids.size
      def device(device_id) = devices[DeviceNames.resolve(device_id)]

      # Makes the GPU current for this thread, as +cudaSetDevice+ does. No collective needs that.
      def set_device!(device_id) = Native.make_current(own(device_id))

      # Waits until the GPU is idle.
      def synchronize!(device_id) = Native.synchronize_gpu(own(device_id))

      def synchronize_all!
        devices.each_key { |id| synchronize!(id) }
        nil
      end

      def detect_topology!
        @topology = Topology::Detector.new(device_ids:)
      end

      def optimal_ring_order = (topology || detect_topology!).optimal_ring_order

      def enable_all_p2p_access!
        @p2p_access_enabled = (topology || detect_topology!).enable_all_p2p!
      end

      # Peer access that a communicator or another library counts on stays on.
      def disable_all_p2p_access!
        Native.disable_peer_access(device_ids) if p2p_access_enabled.any?
        @p2p_access_enabled = {}
        nil
      end

      def p2p_summary
        matrix = (topology || detect_topology!).matrix
        paths = matrix.paths.values
        { gpu_count: devices.size, total_paths: paths.size, p2p_paths: paths.count(&:p2p_supported),
          p2p_enabled: p2p_access_enabled.values.count(true), full_mesh: matrix.full_p2p_mesh? }
      end

      def inspect = "#<#{self.class} device_ids=#{device_ids} ready=#{ready?}>"
      alias to_s inspect

      private

      def describe(id)
        name, uuid, bus_id, memory, capability, multiprocessors = Native.gpu_properties(id)
        Device.new(id, name, uuid, bus_id, memory, capability.join("."), multiprocessors).freeze
      end

      def own(device_id)
        id = DeviceNames.resolve(device_id)
        return id if devices.key?(id)

        raise ArgumentError, "GPU #{device_id.inspect} is not one of this manager's: #{devices.keys}"
      end
    end
  end
end
