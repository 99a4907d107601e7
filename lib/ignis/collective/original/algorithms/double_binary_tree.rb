# frozen_string_literal: true

module Ignis
  module Collective
    module Algorithms
      # Two binary trees that each carry half of the data.
      class DoubleBinaryTree
        include Rooted

        # +parent+ and the children are ranks.
        TreeNode = Struct.new(:gpu_id, :left_child, :parent, :rank, :right_child, :tree_id, keyword_init: true)

        # Returns both trees, each as a TreeNode a rank. No call needs it.
        def build!
          top = (1 << (n_gpus.bit_length - 1)) - 1
          Array.new(2) do |tree_id|
            Common.trees(algorithm, n_gpus, (top + tree_id) % n_gpus)[tree_id].map.with_index do |node, rank|
              left_child, right_child = node[:children]
              TreeNode.new(gpu_id: gpu_ids[rank], parent: node[:parent], rank:, left_child:, right_child:, tree_id:)
            end
          end
        end

        private

        def algorithm = :double_binary_tree
      end
    end
  end
end
