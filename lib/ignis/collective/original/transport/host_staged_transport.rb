# frozen_string_literal: true

module Ignis
  module Collective
    module Transport
      # Copies between any two devices.
      class HostStagedTransport < Base
        include Copies

        def self.available?(_src = nil, _dst = nil) = true
        def self.transport_type = :host_staged
      end
    end
  end
end
