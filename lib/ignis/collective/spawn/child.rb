# frozen_string_literal: true

module Ignis
  module Collective
    class Spawn
      # One forked rank. It leaves its Outcome in a file in memory.
      class Child
        # What a process has buffered would otherwise be written again by its children, or lost as a child exits.
        def self.flush_files
          ObjectSpace.each_object(IO) do |io|
            io.flush if io.stat.file? || [$stdout, $stderr].include?(io)
          rescue IOError, SystemCallError
            next
          end
        end

        def initialize(rank, variables, options, block)
          @rank = rank
          @file = File.for_fd(Native.memory_file, "r+b")
          parent = Process.pid
          @pid = fork { become_rank(parent, variables, options, block) }
        end

        # Nil while the process runs.
        def outcome
          @outcome ||= Process.wait2(@pid, Process::WNOHANG)&.then { |_, status| collect(status) }
        rescue Errno::ECHILD
          @outcome = collect(nil) # The program reaps its children itself.
        end

        def signal(name)
          Process.kill(name, @pid) unless outcome
        rescue Errno::ESRCH
          nil
        end

        private

        def collect(status)
          @file.rewind
          Outcome.read(@file.read, @rank, status)
        ensure
          @file.close
        end

        # The parent's +at_exit+ blocks, such as a test runner's, must not run here.
        def become_rank(parent, variables, options, block)
          Native.die_with_parent
          return unless Process.ppid == parent

          %w[INT TERM].each { |name| trap(name, "DEFAULT") }
          ENV.update(variables)
          Native.use_openmp_threads(variables["OMP_NUM_THREADS"].to_i.clamp(1, 1024))
          @file.write(Outcome.of { Thread.handle_interrupt(Object => :immediate) { work(options, block) } })
          Child.flush_files
          Native.halt
        ensure
          exit!(0)
        end

        # After an error the communicator stays open until the outcome is written, so the others fail later.
        def work(options, block)
          communicator = Communicator.from_env(**options)
          block.call(communicator).tap { communicator.destroy! }
        end
      end
    end
  end
end
