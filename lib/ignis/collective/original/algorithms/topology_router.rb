# frozen_string_literal: true

module Ignis
  module Collective
    module Algorithms
      # Says how the engine would route among some GPUs.
      class TopologyRouter
        # GPUs that NVLink or PCIe switches join. +bandwidth_gbps+ is their slowest such link's, or nil for a lone GPU.
        SwitchGroup = Struct.new(:bandwidth_gbps, :gpu_ids, :switch_id, keyword_init: true)
        # A path of a higher rank passes a host bridge.
        SWITCHED = 2
        # Where the cost model nearly ties, the simpler algorithm wins.
        CLEARLY_FASTER = 0.95
        private_constant :SWITCHED, :CLEARLY_FASTER

        attr_reader :gpu_ids, :topology, :switch_groups

        # +topology+ is a Topology::Matrix or a Topology::Detector, and defaults to this machine's.
        def initialize(gpu_ids:, topology: nil)
          @gpu_ids = Common.ids(gpu_ids)
          @topology = topology || Topology::Matrix.new(gpu_ids)
          matrix = @topology.respond_to?(:matrix) ? @topology.matrix : @topology
          raise ArgumentError, "Expected a Topology::Matrix, got #{matrix.class}" unless matrix.is_a?(Topology::Matrix)

          @matrix = matrix.subset(gpu_ids)
          @switch_groups = islands.map.with_index { |ids, switch_id| group(ids, switch_id) }
        end

        # The GPUs that a message passes. It is never relayed.
        def get_path(src_rank, dst_rank) = [src_rank, dst_rank].map { |rank| gpu_ids[check(rank)] }.uniq

        def optimal_ring_order = @matrix.optimal_ring_order

        # For each rank, its +:gpu_id+ and +:depth+, and the ranks of its +:parent+ and +:children+.
        def optimal_tree_structure(root: 0)
          ring = optimal_ring_order
          order = gpu_ids.each_index.sort_by { |rank| [ring.index(gpu_ids[rank]), rank] }
          Common.trees(:tree, order.size, order.index(check(root))).first.zip(order).to_h do |node, rank|
            [rank, { gpu_id: gpu_ids[rank], depth: node[:depth], parent: node[:parent]&.then { order[_1] },
                     children: order.values_at(*node[:children]) }]
          end
        end

        # +:tree+, +:double_binary_tree+ or +:ring+: the fastest all-reduce of that many bytes, by the cost model.
        def suggest_algorithm(message_size)
          times = %i[tree ring double_binary_tree].to_h { [_1, @matrix.__send__(:predict, gpu_ids, _1, message_size)] }
          times.keys.inject { |best, other| times[other] < CLEARLY_FASTER * times[best] ? other : best }
        end

        private

        def check(rank) = Common.rank(rank, gpu_ids.size)

        def switched(pairs) = pairs.map { @matrix.path(*_1) }.select { |path| path.performance_rank <= SWITCHED }

        def islands
          @matrix.device_ids.inject([]) do |found, id|
            near, far = found.partition { |ids| switched(ids.product([id])).any? }
            far << [*near.flatten, id].sort
          end.sort
        end

        def group(ids, switch_id)
          bandwidth_gbps = switched(ids.permutation(2).to_a).map(&:bandwidth_gbps).min
          SwitchGroup.new(gpu_ids: ids, switch_id:, bandwidth_gbps:)
        end
      end
    end
  end
end
