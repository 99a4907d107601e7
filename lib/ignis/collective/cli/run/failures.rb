# frozen_string_literal: true

module Ignis
  module Collective
    module CLI
      module Run
        # The ranks that have failed, and which of them is to blame.
        class Failures
          # A rank that fails because of another may end before that one does.
          WAIT_FOR_CAUSE = 3

          # The rank that failed first, once that is decided.
          attr_reader :culprit

          def initialize(job)
            @job = job
            @statuses = {}
            @first_time = @culprit = nil
          end

          def add(rank, status, time)
            @first_time = time if @statuses.empty?
            @statuses[rank] = status
          end

          def ranks = @statuses.keys

          # Returns true when it has just found the culprit. +may_wait+ says that the cause may still be running.
          def decide(time, may_wait:)
            return false if culprit || @statuses.empty?

            cause = ranks.find { |rank| !@job.complaint_of(rank) }
            return false if cause.nil? && may_wait && time < @first_time + WAIT_FOR_CAUSE

            @culprit = cause || ranks.first
            true
          end

          def exit_status = @statuses[culprit]&.then { |status| status.exitstatus || (128 + status.termsig) }

          def describe(rank)
            return "rank #{rank} #{fate(@statuses[rank])}" unless rank == culprit

            complaint = @job.complaint_of(rank)&.then { |text| " because of another rank (#{text})" }
            "rank #{rank} failed first: it #{fate(@statuses[rank])}#{complaint}"
          end

          private

          def fate(status)
            return "exited with status #{status.exitstatus}" if status.exited?

            "was killed by signal #{status.termsig} (SIG#{Signal.signame(status.termsig)})"
          end
        end
      end
    end
  end
end
