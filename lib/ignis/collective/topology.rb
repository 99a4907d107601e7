# frozen_string_literal: true

require_relative "topology/path"
require_relative "topology/matrix"
require_relative "topology/detector"

module Ignis
  module Collective
    # How the GPUs are wired to each other.
    module Topology
      # The nominal figures of each kind of link.
      INTERCONNECT_TYPES = {
        nvlink: { bandwidth_gbps: 900, latency_us: 1 }.freeze,
        pcie_p2p: { bandwidth_gbps: 32, latency_us: 5 }.freeze,
        host_staged: { bandwidth_gbps: 12, latency_us: 20 }.freeze,
        none: { bandwidth_gbps: 0, latency_us: Float::INFINITY }.freeze
      }.freeze
    end
  end
end
