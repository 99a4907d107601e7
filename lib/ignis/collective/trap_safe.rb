# frozen_string_literal: true

module Ignis
  module Collective
    # What Ruby forbids a trap handler, in forms that work there too.
    module TrapSafe
      class << self
        # Loads a library that few programs need. That takes a lock, so a trap handler leaves it to another thread.
        def load_library(name)
          require name
        rescue ThreadError
          Thread.new { require name }.tap { |thread| thread.report_on_exception = false }.value
        end

        # Mutex#synchronize. +subject+ names what the lock guards.
        def synchronize(lock, subject)
          raise Error, "A trap handler or callback cannot use the #{subject} that it has interrupted" if lock.owned?

          begin
            acquire(lock)
            yield
          ensure
            lock.unlock if lock.owned?
          end
        end

        private

        # A trap handler may try a lock, but not wait for it.
        def acquire(lock)
          lock.try_lock || lock.lock
        rescue ThreadError
          sleep 0.001 until lock.try_lock
        end
      end
    end
    private_constant :TrapSafe
  end
end
