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
            @is_disk_full = false
            @thread = Thread.new { write_now(*@queue.pop) until @queue.closed? && @queue.empty? }
          end

          def write(target, text)
            @queue << [target, text] unless text.empty?
          end

          def behind? = @queue.size >= BACKLOG
          def broken?(target) = @broken.include?(target)

          # Waits for all to be written, or for so many +seconds+. If output has been lost, +err+ is told.
          def finish(seconds, err)
            @queue.close
            return @thread.kill unless @thread.join(seconds)

            write_now(err, "ignis-collective: some output was lost, because its disk was full\n") if @is_disk_full
          end

          private

          def write_now(target = nil, text = nil)
            return if target.nil? || broken?(target)

            target.sync = true
            target.write(text)
          rescue Errno::ENOSPC, Errno::EDQUOT
            # The job is worth more than its log, and there may be room again later.
            @is_disk_full = true
          rescue SystemCallError, IOError
            @broken << target
          end
        end
      end
    end
  end
end
