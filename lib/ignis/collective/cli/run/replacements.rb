# frozen_string_literal: true

module Ignis
  module Collective
    module CLI
      module Run
        # The ranks that have been replaced: how often in a row, and which failures the job has not yet got over.
        class Replacements
          # A replacement that has been a member for this many seconds has ended a crash loop.
          STABLE = 60

          attr_reader :limit

          def initialize(limit)
            @limit = limit
            @counts = Hash.new(0)
            @admitted_at = {}
            @failures = {}
          end

          # Returns the number of the replacement that is due for the failure, or nil if that would pass the limit.
          def add(failure, time)
            rank = failure.rank
            @counts.delete(rank) if time - (@admitted_at.delete(rank) || time) >= STABLE
            return if @counts[rank] >= limit

            @failures[rank] ||= failure
            @counts[rank] += 1
          end

          # A failure is made good once its rank is among the +members+ again.
          def note_members(members, time)
            (@failures.keys & members).each do |rank|
              @failures.delete(rank)
              @admitted_at[rank] = time
            end
          end

          # Those that no replacement has made good, the earliest first.
          def failures = @failures.values
        end
      end
    end
  end
end
