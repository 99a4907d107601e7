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

          def initialize
            @failures = {}
            @first_time = @culprit = nil
          end

          def add(failure, time)
            @first_time = time if @failures.empty?
            @failures[failure.rank] ||= failure
          end

          def ranks = @failures.keys

          # Returns true when it has just found the culprit. +may_wait+ says that the cause may still be running.
          def decide(time, may_wait:)
            return false if culprit || @failures.empty?

            cause = ranks.find { |rank| !@failures[rank].complaint }
            return false if cause.nil? && may_wait && time < @first_time + WAIT_FOR_CAUSE

            @culprit = cause || ranks.first
            true
          end

          def exit_status = @failures[culprit]&.exit_status

          def describe(rank)
            failure = @failures.fetch(rank)
            return failure.to_s unless rank == culprit

            complaint = failure.complaint&.then { |text| " because of another rank (#{text})" }
            "rank #{rank} failed first: it #{failure.fate}#{complaint}"
          end
        end
      end
    end
  end
end
