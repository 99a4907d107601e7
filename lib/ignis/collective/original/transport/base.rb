# frozen_string_literal: true

module Ignis
  module Collective
    module Transport
      # The link from one device to another. A device is a GPU id or +:cpu+.
      class Base
        class << self
          # Whether this machine has both devices.
          def available?(src = 0, dst = src) = [src, dst].all? { |id| id == :cpu || GpuIds.all.include?(id) }

          def transport_type = raise(NotImplementedError, "#{self} is abstract")
        end

        attr_reader :src_device, :dst_device

        def initialize(src_device:, dst_device:)
          GpuIds.shape([src_device, dst_device] - [:cpu])
          @src_device = src_device
          @dst_device = dst_device
          @ready = false
        end

        def initialize!
          GpuIds.check(gpus)
          @ready = true
          self
        end

        def destroy!
          @ready = false
          nil
        end

        def ready? = @ready
        def transport_type = self.class.transport_type

        # Nominal, in GB/s.
        def estimated_bandwidth = Topology::INTERCONNECT_TYPES.fetch(transport_type)[:bandwidth_gbps].to_f

        # Nominal, in microseconds.
        def estimated_latency = Topology::INTERCONNECT_TYPES.fetch(transport_type)[:latency_us].to_f

        # Waits until both devices are idle.
        def synchronize!
          gpus.each { |id| Native.synchronize_gpu(id) }
          nil
        end

        def to_s = "#{transport_type} #{route}"
        def inspect = "#<#{self.class} #{route}>"

        private

        def route = "from #{[src_device, dst_device].map { _1 == :cpu ? "the host" : "GPU #{_1}" }.join(" to ")}"

        def gpus = [src_device, dst_device].grep(Integer).uniq
      end
    end
  end
end
