# frozen_string_literal: true

require "io/wait"
require_relative "source"
require_relative "writer"

module Ignis
  module Collective
    module CLI
      module Run
        # Passes the ranks' output on, so that no two ranks share a line.
        class Relay
          # More than a pipe holds.
          READ_BYTES = 1 << 20

          # +shown+ has the ranks whose output is wanted, by their numbers on this node. Nil stands for all.
          def initialize(out, err, console, tag: false, shown: nil)
            @out = out
            @err = err
            @console = console
            @tag = tag
            @shown = shown
            @sources = {}
            @keeps_open = false
            @writer = Writer.new
          end

          # What a rank is to write to.
          def outputs_for(rank, local_rank)
            is_shown = @shown.nil? || @shown.include?(local_rank)
            return { out: File.open(File::NULL, "w"), err: File.open(File::NULL, "w") } unless is_shown

            out = open_output(rank, @out)
            # With one pseudo-terminal for both, they stay in order.
            is_shared = out.tty? && @console.terminal?(@err) && @err.stat.rdev == @out.stat.rdev
            { out:, err: is_shared ? out.dup : open_output(rank, @err) }
          end

          # Waits for output, but not once +alarm+ can be read or +seconds+ have passed. If the output is slow or
          # closed, the ranks find that out as they would on their own.
          def pass_on(alarm, seconds)
            @sources.select { |_, source| @writer.broken?(source.target) }.each_key { close(_1) } unless @keeps_open
            return alarm.wait_readable(seconds / 10) if @writer.behind?

            ready, = IO.select([alarm, *@sources.keys], nil, nil, seconds)
            ready&.each { |pipe| read(pipe) }
            @sources.each_value { |source| show(source.target, source.take, source) }
          end

          # From now on, output that nobody reads is dropped. Ctrl-C ends a +tee+ too, and a rank that is saving its
          # work must not die of the broken pipe.
          def keep_open = @keeps_open = true

          # A line of the launcher's own, after the last words of the rank that it is about.
          def say(text, after: nil)
            @sources.select { |_, source| source.rank == after }.each_key { |pipe| drain(pipe) }
            show(@err, "ignis-collective: #{text}\n", nil)
          end

          # A rank's children may hold its pipes open for ever, so this takes only what is there.
          def finish(seconds)
            @sources.dup.each_key do |pipe|
              drain(pipe)
              close(pipe)
            end
            @writer.finish(seconds, @err)
          end

          private

          def open_output(rank, target)
            is_live = rank == @console.rank && @console.terminal?(target)
            reader, writer = (@console.open_for(target) if is_live) || IO.pipe
            @sources[reader] = Source.new(rank, target, prefix: @tag ? "[#{rank}] " : "", is_live:)
            writer
          end

          # Returns the number of bytes.
          def read(pipe)
            source = @sources[pipe] or return 0
            text = read_some(pipe)
            close(pipe) if text.nil?
            return 0 unless text.is_a?(String)

            source.add(text)
            show(source.target, source.take, source)
            text.bytesize
          end

          def read_some(pipe)
            pipe.read_nonblock(READ_BYTES, exception: false)
          rescue Errno::EIO
            # That is a pseudo-terminal's end of file.
            nil
          end

          # A pseudo-terminal gives only a few KiB at a time.
          def drain(pipe)
            total = 0
            while total < READ_BYTES && (bytes = read(pipe)).positive?
              total += bytes
            end
          end

          def close(pipe)
            source = @sources.delete(pipe) or return
            show(source.target, source.take_rest, source)
            pipe.close
          end

          def show(target, text, source)
            return if text.empty?

            if @console.terminal?(target)
              @sources.each_value { |other| @writer.write(other.target, other.end_line) unless other.equal?(source) }
            end
            @writer.write(target, text)
          end
        end
      end
    end
  end
end
