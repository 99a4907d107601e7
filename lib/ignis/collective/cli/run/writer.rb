# frozen_string_literal: true

module Ignis
  module Collective
    module CLI
      module Run
        # Writes in a thread of its own, so that a reader who stalls does not keep the launcher from its ranks.
        # One thread serves both outputs, which may be the same pipe.
        class Writer
          BACKLOG = 16

          def initialize
            @queue = Queue.new
            @broken = []
            @thread = Thread.new { write_now(*@queue.pop) until @queue.closed? && @queue.empty? }
          end

          def write(target, text)
            @queue << [target, text] unless text.empty?
          end

          def behind? = @queue.size >= BACKLOG
          def broken?(target) = @broken.include?(target)

          # Waits for all to be written, or for so many +seconds+.
          def finish(seconds)
            @queue.close
            @thread.join(seconds) || @thread.kill
          end

          private

          def write_now(target = nil, text = nil)
            return if target.nil? || broken?(target)

            target.sync = true
            target.write(text)
          rescue SystemCallError, IOError
            @broken << target
          end
        end
      end
    end
  end
end
