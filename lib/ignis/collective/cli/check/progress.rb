# frozen_string_literal: true

require "io/console"

module Ignis
  module Collective
    module CLI
      class Check
        # A bar in the last line of a terminal. Any other output gets only the lines that stay.
        class Progress
          WIDTH = 30
          ERASE = "\r\e[K"

          # These count cases.
          attr_accessor :done, :total

          def initialize(out)
            @out = out
            @is_terminal = out.is_a?(IO) && out.tty?
            @done = 0
            @total = 0
          end

          def show(label, done = @done)
            return unless @is_terminal

            percent = 100 * done / [total, 1].max
            line = "[#{("#" * (WIDTH * percent / 100)).ljust(WIDTH)}] #{percent.to_s.rjust(3)}% #{label}"
            # A line that wraps could not be erased.
            draw(line[0, (@out.winsize.last.nonzero? || 80) - 1])
          end

          def say(text)
            clear
            @out.puts text
            @out.flush
          end

          def clear = (draw("") if @is_terminal)

          private

          def draw(line)
            @out.print ERASE, line unless line == @line
            @out.flush
            @line = line
          end
        end
      end
    end
  end
end
