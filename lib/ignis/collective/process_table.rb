# frozen_string_literal: true

module Ignis
  module Collective
    # What /proc says about processes. One may end at any moment, and is then left out.
    module ProcessTable
      # +foreground+ is the process group that has the process's terminal.
      Entry = Struct.new(:pid, :state, :parent, :group, :foreground) do
        def zombie? = state == "Z"
      end

      class << self
        # Empty if /proc is that of another PID namespace, whose numbers mean other processes.
        def all
          return [] unless File.readlink("/proc/self") == Process.pid.to_s

          Dir.children("/proc").filter_map { |name| entry(name.to_i) if name.to_i.positive? }
        end

        def entry(pid)
          # The program's name comes before these, in parentheses, and may hold anything.
          state, parent, group, _session, _terminal, foreground = read(pid, "stat").rpartition(") ").last.split
          Entry.new(pid, state, parent.to_i, group.to_i, foreground.to_i) if state
        end

        # The pids of this process's parent, of that one's, and so on.
        def parent_chain = Enumerator.produce(Process.ppid) { |pid| entry(pid)&.parent || 0 }.take_while(&:positive?)

        def command(pid) = read(pid, "cmdline").split("\0")

        private

        def read(pid, name)
          File.binread("/proc/#{pid == Process.pid ? "self" : pid}/#{name}")
        rescue Errno::ENOENT, Errno::ESRCH, Errno::EACCES, Errno::EPERM
          ""
        end
      end
    end
    private_constant :ProcessTable
  end
end
