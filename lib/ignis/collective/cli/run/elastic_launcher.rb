# frozen_string_literal: true

require_relative "launcher"
require_relative "replacements"

module Ignis
  module Collective
    module CLI
      module Run
        # Watches over a job that processes may join. It replaces ranks that fail, and ends those that are still waiting
        # to be admitted when the job is over. A failure is made good by a replacement, or by members that
        # shrink and then finish.
        class ElasticLauncher < Launcher
          # With no +max_replacements+, a failure is what it is to any launcher.
          def initialize(command, max_replacements:, **options)
            super(command, **options)
            @replacements = Replacements.new(max_replacements)
            # The generations in which this node's members have exited with 0.
            @finishes = []
            @member_seen_at = Clock.now
            @over_at = nil
          end

          private

          def supervise(signals)
            @relay.say("the job is running already, so this node's ranks wait to be admitted") if @nodes.late?
            super
          end

          def step(signals)
            super
            @replacements.note_members(@job.members, Clock.now)
            end_job unless @over_at || (job_running? && @job.running?)
            @job.signal("KILL") if @over_at && Clock.now >= @over_at + @grace
          end

          def last_finish = [0, *@finishes, *@nodes.finishes].max

          # A rank that the others have dropped, and then finished without, counts only for the grace period. It may
          # have been stopped, and would keep the launcher waiting for ever.
          def job_running?
            is_dropped = @job.members.all? { |rank| (1...last_finish).cover?(@job.generation_of(rank)) }
            @member_seen_at = Clock.now unless is_dropped
            @nodes.job_running?(@job.members.any? && !(is_dropped && Clock.now > @member_seen_at + @grace))
          end

          # No member is left, so the failures that have not been made good are the job's.
          def end_job
            @over_at = Clock.now
            failures = @replacements.failures.select { |failure| failure.generation >= last_finish }
            failures.each { |failure| @failures.add(failure, Clock.now) } unless ended_by_user?
            dismiss_the_rest if @job.running? && !stopping?
            @job.ask_to_end("TERM", @job.running_groups)
            blame if @failures.decide(Clock.now, may_wait: false)
          end

          def dismiss_the_rest
            ranks = @job.running_ranks.map { |rank| "rank #{rank}" }.join(", ")
            host = @nodes.lost_host
            @stop_status = 1 if host
            return @relay.say("the job at #{host} has become unreachable; stopping #{ranks}") if host

            @relay.say("the job has ended #{@job.members.any? ? "without" : "before it admitted"} #{ranks}")
          end

          def note(rank, status)
            return note_newcomer(rank, status) if @job.waiting?(rank)

            if status.success?
              @finishes << @job.generation_of(rank)
              @nodes.tell_finish(@finishes.last)
            end
            super
          end

          # A process that was never admitted is no part of the job, so a signal that ends it does not end the members.
          def note_newcomer(rank, status)
            return if @over_at || status.success?
            return note_failure(rank, status) unless stopping? || ended_by_user?

            note_end(rank, status) unless @job.members.any? || @has_success
          end

          def note_failure(rank, status)
            return super unless replaceable?(rank)

            failure = @job.failure_of(rank, status)
            number = @replacements.add(failure, Clock.now)
            return replace(failure, number) if number

            @relay.say("giving up on rank #{rank} at --max-replacements #{@replacements.limit}", after: rank)
            super
          end

          # If a rank ends before the job has started, the start fails for all.
          def replaceable?(rank)
            return false if @replacements.limit.zero? || stopping? || ended_by_user?

            @job.waiting?(rank) || @job.member?(rank)
          end

          def replace(failure, number)
            @job.ask_to_end("TERM", [failure.status.pid])
            return unless job_running?

            @relay.say("#{failure}; replacing it (#{number} of #{@replacements.limit})", after: failure.rank)
            @job.start([failure.rank], joins: true) { |rank, local_rank| streams_of(rank, local_rank) }
          end
        end
      end
    end
  end
end
