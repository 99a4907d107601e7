# frozen_string_literal: true

require_relative "../gpu_ids"

module Ignis
  module Collective
    module Topology
      # Finds this machine's {Matrix}.
      class Detector
        attr_reader :matrix

        # +device_ids+ defaults to every GPU. A +matrix+, such as a parsed one, stands in for this machine.
        def initialize(device_ids: nil, matrix: nil)
          @matrix = matrix ? matrix.subset(device_ids || matrix.device_ids) : Matrix.new(device_ids || all_device_ids)
        end

        def all_device_ids = GpuIds.all

        def optimal_ring_order = matrix.optimal_ring_order

        # Turns on what peer access there is, and says for each <tt>[src, dst]</tt> whether it is on.
        def enable_all_p2p! = Native.enable_peer_access(matrix.device_ids).to_h

        def to_s = matrix.to_s
        def inspect = "#<#{self.class} device_ids=#{matrix.device_ids}>"
      end
    end
  end
end
