# frozen_string_literal: true

module Ignis
  module Collective
    module CLI
      module Run
        # One output of a rank: what has been read from it, and how much of that is ready to be shown.
        class Source
          # A rank that never ends its line must not fill the memory.
          LONGEST_LINE = 64 << 20
          # How long the console's unfinished line is held back, in case its end follows.
          PATIENCE = 0.1

          attr_reader :rank, :target

          # +is_live+ says that unfinished lines are shown too.
          def initialize(rank, target, prefix:, is_live:)
            @rank = rank
            @target = target
            @prefix = prefix
            @is_live = is_live
            @held = "".b
            # How many of the held bytes are whole lines.
            @whole = 0
            @line_start = nil
            @is_mid_line = false
          end

          def add(text)
            line_end = text.rindex("\n")
            @line_start = Clock.now if line_end || @held.empty?
            @whole = @held.bytesize + line_end + 1 if line_end
            @held << text
          end

          # Whether the text last taken has left a line unfinished.
          def mid_line? = @is_mid_line

          # The text to show now.
          def take
            return take_rest if @whole.zero? && @held.bytesize > LONGEST_LINE

            is_overdue = @is_live && !@held.empty? && ((mid_line? && @whole.zero?) || waited > PATIENCE)
            cut(is_overdue ? @held.bytesize : @whole)
          end

          # All that is left, with its line ended.
          def take_rest = cut(@held.bytesize) + end_line

          # What ends an unfinished line, so that another's can follow.
          def end_line
            ending = mid_line? ? "\n" : ""
            @is_mid_line = false
            ending
          end

          private

          def waited = Clock.now - @line_start

          def cut(bytes)
            return "" if bytes.zero?

            lines = @held.slice!(0, bytes).lines
            @whole = 0
            text = lines.map.with_index { |line, index| index.zero? && mid_line? ? line : @prefix + line }.join
            @is_mid_line = !text.end_with?("\n")
            # A progress bar starts its line anew with each carriage return.
            @is_live ? text.gsub(/\r(?!\n)/n, "\r#{@prefix}") : text
          end
        end
      end
    end
  end
end
