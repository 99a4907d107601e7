# frozen_string_literal: true

require_relative "console"
require_relative "failures"
require_relative "job"
require_relative "relay"
require_relative "signals"

module Ignis
  module Collective
    module CLI
      module Run
        # Watches over a job until it has ended. A job is stopped with one signal, and killed after a grace period.
        class Launcher
          TICK = 0.05
          ENDING = %w[INT TERM HUP QUIT].freeze
          # How long to wait, at the very end, for a process that SIGKILL does not end, or for a stalled reader.
          LAST_WAIT = 3

          def initialize(command, nodes:, out:, err:, console: nil, grace: 30, keep_going: false, variables: {},
                         **output)
            @nodes = nodes
            @grace = grace
            @keep_going = keep_going
            @console = Console.new(console, nodes)
            @relay = Relay.new(out, err, @console, **output)
            @job = Job.new(command, nodes, variables:)
            @failures = Failures.new
            # The signals that the ranks have been sent.
            @sent = []
            @kill_time = @stop_signal = @stop_status = nil
            @is_ended_by_user = @has_success = false
          end

          # Returns the exit status of the rank that failed first, else 128 plus the signal that ended a rank, else 0.
          def run
            Signals.catching { |signals| supervise(signals) }
            @relay.finish(ended_by_user? ? LAST_WAIT : nil)
            @failures.exit_status || @stop_status || 0
          ensure
            @job.close
            @console.restore
          end

          def ended_by_user? = @is_ended_by_user

          private

          def stopping? = !@kill_time.nil?

          def supervise(signals)
            @relay.say("restarting the job (#{@nodes.restarts} of #{@nodes.max_restarts})") if @nodes.restarts.positive?
            @job.start(@nodes.ranks, joins: @nodes.late?) { |rank, local_rank| streams_of(rank, local_rank) }
            step(signals) while @job.running?
            stop("TERM") if @failures.culprit && !stopping?
            step(signals) while stopping? && Clock.now < @kill_time + LAST_WAIT && @job.alive?
          end

          def streams_of(rank, local_rank) = { in: @console.input_of(rank), **@relay.outputs_for(rank, local_rank) }

          def step(signals)
            @relay.pass_on(signals.io, TICK)
            signals.take.each { |name| handle(name) }
            @job.reap.each { |rank, status| note(rank, status) }
            blame if @failures.decide(Clock.now, may_wait: @job.running? && !@has_success)
            stop("TERM") if @nodes.failed_elsewhere? && !stopping? && !@keep_going
            kill if stopping? && Clock.now >= @kill_time
          end

          # The ranks have sessions of their own, so the terminal's signals reach them only from here.
          def handle(name)
            case name
            when "CHLD" then @job.reap_orphans
            when *ENDING then end_for_user(name)
            when "TSTP" then suspend
            when "WINCH" then @job.signal(name) if @console.resize
            else
              @sent |= [name]
              @job.signal(name)
            end
          end

          def suspend
            @job.signal("STOP")
            Process.kill("STOP", Process.pid)
          end

          def end_for_user(name)
            @is_ended_by_user = true
            return @kill_time = Clock.now if name == "INT" && @sent.include?(name)
            return stop(name) if name == "TERM"

            # The ranks may trap the others and go on, so the grace period starts only when one of them ends.
            @relay.keep_open
            @sent.include?(name) ? @job.signal(name) : ask_to_end(name)
          end

          def stop(name)
            ask_to_end(name) unless @sent.include?(name)
            start_grace_period(name) unless stopping?
          end

          def ask_to_end(name)
            @job.ask_to_end(name)
            @sent << name
          end

          def start_grace_period(signal)
            @stop_signal = signal
            @kill_time = Clock.now + @grace
            @relay.keep_open
          end

          def kill
            unless @sent.include?("KILL")
              left = @job.running_ranks.map { |rank| "rank #{rank}" }
              @relay.say("killing #{left.empty? ? "what the ranks have started" : left.join(", ")}")
              @sent << "KILL"
            end
            @job.kill
          end

          def note(rank, status) = status.success? ? @has_success = true : note_end(rank, status)

          def note_end(rank, status)
            # A shell that a signal ends exits with 128 plus its number.
            signal = @sent.find { |name| Signal.list[name] == (status.termsig || (status.exitstatus - 128)) }
            signal ||= @stop_signal if @job.complaint_of(rank)
            signal ? note_stop(signal) : note_failure(rank, status)
          end

          # A signal that was passed on is no failure. The other ranks have it too, and may be saving their work.
          def note_stop(signal)
            @stop_status = 128 + Signal.list[signal] if @stop_status.nil? || signal == "KILL"
            return if stopping? || @keep_going

            @is_ended_by_user = true
            start_grace_period(signal)
          end

          def note_failure(rank, status)
            @failures.add(@job.failure_of(rank, status), Clock.now)
            @job.ask_to_end("TERM", [status.pid]) unless stopping?
            report(rank) if @failures.culprit && @keep_going
          end

          def blame
            culprit = @failures.culprit
            stops_the_rest = @job.running? && !@keep_going && !stopping?
            @nodes.tell_failure
            report(culprit, stops_the_rest ? "; stopping the other ranks" : "")
            (@failures.ranks - [culprit]).each { |rank| report(rank) } if @keep_going
            stop("TERM") if stops_the_rest
          end

          def report(rank, remark = "") = @relay.say("#{@failures.describe(rank)}#{remark}", after: rank)
        end
      end
    end
  end
end
