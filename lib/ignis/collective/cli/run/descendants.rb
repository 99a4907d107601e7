# frozen_string_literal: true

module Ignis
  module Collective
    module CLI
      module Run
        # All processes that a job has started. The launcher adopts those whose parents end, so not even a daemon
        # gets away.
        class Descendants
          # The children that the launcher already has, such as a shell's +tee+, are no part of the job.
          def initialize
            @outsiders = children(ProcessTable.all).map(&:pid)
            Native.adopt_orphans(true)
          end

          # The process groups that have a living member.
          def groups
            table = ProcessTable.all
            by_parent = table.group_by(&:parent)
            found = children(table).reject { |child| @outsiders.include?(child.pid) }
            # The loop also visits what it appends.
            found.each { |process| found.concat(by_parent.delete(process.pid) || []) }
            # A rank is in the launcher's own group until it has made a session.
            found.reject(&:zombie?).map(&:group).uniq - [Process.getpgrp]
          end

          # Collects the adopted processes that have ended. +ranks+ are pids that someone else waits for.
          def reap(ranks)
            ended = children(ProcessTable.all).select(&:zombie?).map(&:pid) - @outsiders - ranks
            ended.each { |pid| Process.wait(pid, Process::WNOHANG) }
          end

          def close = Native.adopt_orphans(false)

          private

          def children(table) = table.select { |process| process.parent == Process.pid }
        end
      end
    end
  end
end
