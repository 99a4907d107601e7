# frozen_string_literal: true

require_relative "common"
require_relative "transport/base"
require_relative "transport/copies"
require_relative "transport/handles"
require_relative "transport/p2p_transport"
require_relative "transport/host_staged_transport"
require_relative "transport/ipc_transport"
require_relative "transport/vmm_ipc_transport"

module Ignis
  module Collective
    # The original gem's transports. A {Communicator} needs none of them. docs/migration.md has the details.
    module Transport
      private_constant :Copies, :Handles
    end
  end
end
