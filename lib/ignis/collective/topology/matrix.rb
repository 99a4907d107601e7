# frozen_string_literal: true

module Ignis
  module Collective
    module Topology
      # The path between each pair of some GPUs.
      class Matrix
        # +paths+ maps <tt>[src, dst]</tt> to a {Path}, for each pair of different GPUs.
        attr_reader :device_ids, :paths

        # Reads the output of <tt>nvidia-smi topo -m</tt>, which may be another machine's. That does not say
        # whether peer access works: pass <tt>p2p: false</tt> for a machine where it does not.
        def self.parse(text, p2p: true)
          raise ArgumentError, "Expected the text of a table, got #{text.class}" unless text.is_a?(String)

          allocate.__send__(:adopt, Native::Matrix.parse(text.dup.force_encoding(Encoding::UTF_8).scrub, p2p))
        end

        # Asks the driver and NVML about this machine's GPUs.
        def initialize(device_ids)
          adopt(Native::Matrix.discover(GpuIds.check(device_ids)))
        end

        # Nil from a GPU to itself.
        def path(src, dst) = paths[[src, dst]]

        def full_p2p_mesh? = paths.each_value.all?(&:p2p_supported)

        # The GPUs in the ring whose slowest link is fastest.
        def optimal_ring_order = @native.ring_order

        # The matrix of some of the GPUs.
        def subset(ids) = Matrix.allocate.adopt(@native.subset(GpuIds.shape(ids)))

        def to_s
          rows = device_ids.map do |src|
            ["GPU#{src}", *device_ids.map { |dst| path(src, dst)&.interconnect_type || "X" }]
          end
          [["", *device_ids.map { |id| "GPU#{id}" }], *rows]
            .map { |cells| cells.map { |cell| cell.to_s.ljust(12) }.join.rstrip }.join("\n")
        end

        def inspect = "#<#{self.class} device_ids=#{device_ids} #{paths.values.map(&:interconnect_type).tally}>"

        protected

        def adopt(native)
          @native = native
          @device_ids = native.ids.freeze
          @paths = device_ids.permutation(2).to_h { |src, dst| [[src, dst], build_path(src, dst)] }.freeze
          self
        end

        private

        def predict(ids, algorithm, bytes) = @native.predict(ids, algorithm, bytes)

        def build_path(src_device, dst_device)
          interconnect_type, performance_rank, p2p_supported, native_atomics, bandwidth_gbps =
            @native.path(src_device, dst_device)
          Path.new(src_device:, dst_device:, interconnect_type:, performance_rank:, p2p_supported:, native_atomics:,
                   bandwidth_gbps:)
        end
      end
    end
  end
end
