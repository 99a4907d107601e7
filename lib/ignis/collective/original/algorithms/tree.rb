# frozen_string_literal: true

module Ignis
  module Collective
    module Algorithms
      # One binary tree.
      class Tree
        include Rooted

        # +parent+ and +children+ are ranks.
        TreeNode = Struct.new(:children, :depth, :gpu_id, :parent, :rank, keyword_init: true)

        # A TreeNode a rank, as the tree hangs from rank 0.
        def tree
          @tree ||= Common.trees(algorithm, n_gpus, 0).first.map.with_index do |node, rank|
            TreeNode.new(**node, rank:, gpu_id: gpu_ids[rank])
          end
        end

        private

        def algorithm = :tree
      end
    end
  end
end
