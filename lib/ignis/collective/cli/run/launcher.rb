# frozen_string_literal: true

require_relative "job"
require_relative "relay"
require_relative "signals"

module Ignis
  module Collective
    module CLI
      module Run
        # Watches over a job's ranks until all have ended.
        class Launcher
          TICK = 0.05
          # A rank that fails because it has lost a peer may end before that peer does.
          WAIT_FOR_CAUSE = 1
          WAIT_BEFORE_KILL = 3

          # +arguments+ are Ruby's.
          def initialize(arguments, count:, out:, err:, tag: false, keep_going: false)
            @job = Job.new(arguments, count)
            @relay = Relay.new(out, err, tag:)
            @keep_going = keep_going
            @ended = {}
            @first_failure = @culprit = @kill_time = nil
            @interrupts = 0
          end

          # Returns the exit status of the rank that failed first, or 0.
          def run
            Signals.catching do |signals|
              @job.start { |rank, out, err| @relay.add(rank, out, err) }
              step(signals) while @job.running?
            end
            @relay.finish
            @culprit ? @ended[@culprit].then { |status| status.exitstatus || (128 + status.termsig) } : 0
          ensure
            @job.close
          end

          private

          def now = Process.clock_gettime(Process::CLOCK_MONOTONIC)

          def step(signals)
            @relay.pass_on(signals.io, TICK)
            signals.take.each { |name| forward(name) }
            @job.reap.each { |rank, status| note(rank, status) }
            blame if @first_failure && !@culprit
            @job.signal("KILL") if @kill_time&.<(now)
          end

          # The ranks have sessions of their own, so the terminal's signals reach them only from here.
          def forward(name)
            @interrupts += 1 if name == "INT"
            @job.signal({ "TSTP" => "STOP", "INT" => @interrupts > 1 ? "KILL" : "INT" }.fetch(name, name))
            Process.kill("STOP", Process.pid) if name == "TSTP"
          end

          def note(rank, status)
            @ended[rank] = status
            return if status.success?

            @first_failure ||= now
            @relay.say("rank #{rank} #{fate(status)}", after: rank) if @culprit && @keep_going
          end

          def blame
            failed = @ended.reject { |_, status| status.success? }.keys
            cause = failed.find { |rank| !@job.lost_a_peer?(rank) }
            return if cause.nil? && @job.running? && now < @first_failure + WAIT_FOR_CAUSE

            @culprit = cause || failed.first
            announce(failed - [@culprit])
            stop_the_rest unless @keep_going
          end

          def announce(others)
            stopping = "; stopping the other ranks" if @job.running? && !@keep_going
            lost = ", having lost a peer" if @job.lost_a_peer?(@culprit)
            @relay.say("rank #{@culprit} failed first: it #{fate(@ended[@culprit])}#{lost}#{stopping}", after: @culprit)
            others.each { |rank| @relay.say("rank #{rank} #{fate(@ended[rank])}", after: rank) } if @keep_going
          end

          def stop_the_rest
            %w[TERM CONT].each { |name| @job.signal(name) }
            @kill_time = now + WAIT_BEFORE_KILL
          end

          def fate(status)
            return "exited with status #{status.exitstatus}" if status.exited?

            "was killed by signal #{status.termsig} (SIG#{Signal.signame(status.termsig)})"
          end
        end
      end
    end
  end
end
