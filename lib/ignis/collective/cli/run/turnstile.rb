# frozen_string_literal: true

require "socket"

module Ignis
  module Collective
    module CLI
      module Run
        # The master's port is free for a moment between the launchers' meeting and their first door. Another launcher
        # on that host could listen there, and start a second job. So no more of a host's launchers go to the meeting
        # at once than it needs. Each holds an abstract Unix socket, which the kernel frees if it dies.
        class Turnstile
          def initialize(name, places)
            @names = Array.new(places) { |place| "\0ignis-collective/launchers/#{Process.uid}/#{name}/#{place}" }
          end

          # Runs the block once a place is free.
          def pass(timeout)
            deadline = now + timeout
            until (place = take_place)
              raise Error, "other launchers here have not started the job in #{timeout} s" if now > deadline

              sleep 0.05
            end
            yield
          ensure
            place&.close
          end

          private

          def now = Process.clock_gettime(Process::CLOCK_MONOTONIC)

          def take_place
            @names.each do |name|
              return UNIXServer.new(name)
            rescue Errno::EADDRINUSE
              next
            end
            nil
          end
        end
      end
    end
  end
end
