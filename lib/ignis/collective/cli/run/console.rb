# frozen_string_literal: true

require "io/console"
require "pty"

module Ignis
  module Collective
    module CLI
      module Run
        # The rank that has the launcher's standard input. Where the launcher writes to a terminal, that rank writes to
        # a pseudo-terminal, so that it draws progress bars and prompts as it would on its own.
        class Console
          attr_reader :rank

          # A node that does not have +rank+ takes its own first.
          def initialize(rank, nodes)
            if rank && rank >= nodes.world_size
              raise ArgumentError, "--console is #{rank}, but the job's ranks are 0 to #{nodes.world_size - 1}"
            end

            @rank = nodes.ranks.cover?(rank) ? rank : nodes.ranks.first
            # The launcher's end of each pseudo-terminal, with the terminal that it stands for.
            @terminals = {}
            @mode = nil
          end

          def input_of(rank) = rank == @rank ? :in : File::NULL
          def terminal?(stream) = stream.is_a?(IO) && stream.tty?

          # The ends to read and to write of a pseudo-terminal that stands for +terminal+. Nil if the system has none.
          def open_for(terminal)
            reader, writer = PTY.open
            # The real terminal is the one to translate line ends.
            writer.raw!
            @terminals[reader] = terminal
            resize
            @mode ||= terminal.console_mode if foreground?
            [reader, writer]
          rescue RuntimeError, SystemCallError
            nil
          end

          # Returns whether there was a pseudo-terminal to resize.
          def resize
            @terminals.each { |reader, terminal| reader.winsize = terminal.winsize unless reader.closed? }.any?
          rescue SystemCallError
            false
          end

          # A rank that is killed at a prompt leaves the terminal without echo.
          def restore
            @terminals.values.first.console_mode = @mode if @mode && foreground?
          rescue SystemCallError
            nil
          end

          private

          # A background process that sets its terminal's mode is stopped.
          def foreground? = ProcessTable.entry(Process.pid)&.then { |own| own.group == own.foreground } || false
        end
      end
    end
  end
end
