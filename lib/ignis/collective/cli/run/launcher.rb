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
          ENDING = %w[INT TERM HUP QUIT].freeze
          # A rank that fails because of another may end before that one does.
          WAIT_FOR_CAUSE = 3
          WAIT_BEFORE_KILL = 3

          # +arguments+ are Ruby's.
          def initialize(arguments, nodes:, out:, err:, tag: false, keep_going: false)
            @nodes = nodes
            @job = Job.new(arguments, nodes)
            @relay = Relay.new(out, err, tag:)
            @keep_going = keep_going
            @ended = {}
            @first_failure = @culprit = @kill_time = nil
            @forwarded = []
          end

          # Returns the exit status of the rank that failed first, or 0.
          def run
            Signals.catching do |signals|
              @job.start { |rank, out, err| @relay.add(rank, out, err) }
              step(signals) while @job.running?
            end
            @relay.finish(ended_by_user? ? WAIT_BEFORE_KILL : nil)
            @culprit ? @ended[@culprit].then { |status| status.exitstatus || (128 + status.termsig) } : 0
          ensure
            @job.close
          end

          def ended_by_user? = @forwarded.intersect?(ENDING)

          private

          def now = Process.clock_gettime(Process::CLOCK_MONOTONIC)

          def step(signals)
            @relay.pass_on(signals.io, TICK)
            signals.take.each { |name| forward(name) }
            @job.reap.each { |rank, status| note(rank, status) }
            blame if @first_failure && !@culprit
            stop_the_rest if @nodes.failed_elsewhere? && !@kill_time && !@keep_going
            @job.signal("KILL") if @kill_time&.<(now)
          end

          # The ranks have sessions of their own, so the terminal's signals reach them only from here.
          def forward(name)
            @job.signal({ "TSTP" => "STOP", "INT" => @forwarded.include?("INT") ? "KILL" : "INT" }.fetch(name, name))
            @job.signal("CONT") if ENDING.include?(name)
            @forwarded |= [name]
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
            cause = failed.find { |rank| !@job.complaint_of(rank) }
            return if cause.nil? && @job.running? && failed.size == @ended.size && now < @first_failure + WAIT_FOR_CAUSE

            @culprit = cause || failed.first
            @nodes.tell_failure
            announce(failed - [@culprit])
            stop_the_rest unless @keep_going
          end

          def announce(others)
            stopping = "; stopping the other ranks" if @job.running? && !@keep_going
            complaint = @job.complaint_of(@culprit)&.then { |text| " because of another rank (#{text})" }
            @relay.say("rank #{@culprit} failed first: it #{fate(@ended[@culprit])}#{complaint}#{stopping}",
                       after: @culprit)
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
