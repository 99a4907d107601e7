# frozen_string_literal: true

module Ignis
  module Collective
    module CLI
      module Run
        # How a rank has failed.
        class Failure
          attr_reader :rank, :status, :complaint, :generation

          # +complaint+ is the error through which another rank has made it fail, if any. +generation+ is as in
          # ExitRecord.
          def initialize(rank, status, complaint, generation)
            @rank = rank
            @status = status
            @complaint = complaint
            @generation = generation
          end

          def exit_status = status.exitstatus || (128 + status.termsig)
          def to_s = "rank #{rank} #{fate}"

          def fate
            return "exited with status #{status.exitstatus}" if status.exited?

            "was killed by signal #{status.termsig} (SIG#{Signal.signame(status.termsig)})"
          end
        end
      end
    end
  end
end
