# frozen_string_literal: true

require_relative "common"
require_relative "algorithms/ring"
require_relative "algorithms/rooted"
require_relative "algorithms/tree"
require_relative "algorithms/double_binary_tree"
require_relative "algorithms/reduction_ops"
require_relative "algorithms/topology_router"
require_relative "algorithms/pipeliner"

module Ignis
  module Collective
    # The original gem's algorithms, on pointers and sizes in bytes. A new program passes +algorithm:+ to a
    # {Communicator} instead. docs/migration.md has the details.
    module Algorithms
      private_constant :Rooted
    end
  end
end

Ignis::Collective.const_get(:Blockless).cover(Ignis::Collective::Algorithms)
