# frozen_string_literal: true

require "json"

module Ignis
  module Collective
    module CLI
      class Check
        # Starts the processes of one arrangement, passes on what they find, and sees to it that they end.
        class Workers
          # The self-test always runs, and nothing of the user's own job is read or written.
          VARIABLES = { "IGNIS_SELF_TEST" => "on", "IGNIS_TRACE" => "", "IGNIS_TUNING" => "" }.freeze
          TICK = 0.05
          # How long the others have to end once one has failed. They may know the cause.
          GRACE = 2
          # How long to wait for a process that SIGKILL does not end, as in a driver that hangs.
          LAST_WAIT = 5

          def initialize(outcome, variables, task)
            @outcome = outcome
            @nodes = Run::Nodes.new(outcome.processes)
            command = [*Run::RUBY, "-e", Worker::MAIN, "--", JSON.generate(task)]
            @job = Run::Job.new(command, @nodes, variables: VARIABLES.merge(variables))
            # Each process's number and unfinished line, by its pipe.
            @pipes = {}
          end

          # Returns once they have ended, or have found nothing for +patience+ seconds. It yields now and then.
          def watch(patience)
            @job.start(@nodes.ranks, joins: false) { |process| streams_of(process) }
            @last_event = Clock.now
            while @job.running? && Clock.now - @last_event < (@outcome.stopped? ? GRACE : patience)
              step
              yield if block_given?
            end
            @outcome.stop("it hangs: nothing has happened for #{patience} s") if @job.running? && !@outcome.stopped?
            @outcome.finish
          ensure
            close
          end

          private

          def streams_of(process)
            reader, writer = IO.pipe
            @pipes[reader] = [process, "".b]
            { in: File::NULL, out: writer, err: writer }
          end

          # A process's last lines are read after its end is known, and before that is judged.
          def step
            IO.select(@pipes.keys, nil, nil, TICK)
            ended = @job.reap
            @pipes.dup.each_key { |pipe| read(pipe) }
            ended.each { |process, status| note_failure(process, status) unless status.success? }
          end

          def note_failure(process, status)
            how = status.signaled? ? "died of SIG#{Signal.signame(status.termsig)}" : "exited with #{status.exitstatus}"
            @outcome.stop("process #{process} #{how}")
            @last_event = Clock.now
          end

          def read(pipe)
            process, unfinished = @pipes[pipe]
            text = pipe.read_nonblock(1 << 20, exception: false)
            return @pipes.delete(pipe.tap(&:close)) if text.nil?

            unfinished << text if text.is_a?(String)
            while (line = unfinished.slice!(/\A.*\n/))
              take(process, line.force_encoding(Encoding::UTF_8).scrub.chomp)
            end
          end

          def take(process, line)
            _, mark, json = line.partition(Worker::MARK)
            return @outcome.hear(process, line) if mark.empty?

            @outcome.add(process, JSON.parse(json, symbolize_names: true))
            @last_event = Clock.now
          rescue JSON::ParserError
            @outcome.hear(process, line)
          end

          def close
            @job.kill if @job.running?
            deadline = Clock.now + LAST_WAIT
            sleep TICK while @job.reap && @job.running? && Clock.now < deadline
            @job.close unless @job.running?
            [@nodes, *@pipes.keys].each(&:close)
          end
        end
      end
    end
  end
end
