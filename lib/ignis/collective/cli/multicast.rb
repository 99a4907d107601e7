# frozen_string_literal: true

module Ignis
  module Collective
    module CLI
      # Finds out whether a communicator's calls can go through an NVSwitch.
      module Multicast
        # Why they cannot, or nil. Only a call shows whether the switch can be set up, so every process must ask.
        def self.obstacle(comm)
          comm.all_reduce(comm.devices.map { |device| Buffer.from([0.0], device:) }, algorithm: :multicast)
          comm.explain(:all_reduce, bytes: 4, algorithm: :multicast)[:no_multicast]
        end
      end
    end
  end
end
