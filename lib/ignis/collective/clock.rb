# frozen_string_literal: true

module Ignis
  module Collective
    # Monotonic seconds, which all processes of a machine count alike.
    module Clock
      def self.now = Process.clock_gettime(Process::CLOCK_MONOTONIC)
    end
    private_constant :Clock
  end
end
