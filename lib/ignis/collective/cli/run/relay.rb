# frozen_string_literal: true

require "io/wait"
require_relative "writer"

module Ignis
  module Collective
    module CLI
      module Run
        # Passes the ranks' output on, a whole line at a time.
        class Relay
          # A rank that never ends its line must not fill the memory.
          LONGEST_LINE = 64 << 20
          # More than a pipe holds.
          READ_BYTES = 1 << 20

          # One pipe's rank, where its lines go, and the line that it has begun.
          Source = Struct.new(:rank, :target, :begun)

          def initialize(out, err, tag:)
            @out = out
            @err = err
            @tag = tag
            @sources = {}
            @writer = Writer.new
          end

          def add(rank, out, err)
            { out => @out, err => @err }.each { |pipe, target| @sources[pipe] = Source.new(rank, target, "".b) }
          end

          # Waits for output, but not once +alarm+ can be read or +seconds+ have passed. If the output is slow or
          # closed, the ranks find that out as they would on their own.
          def pass_on(alarm, seconds)
            @sources.select { |_, source| @writer.broken?(source.target) }.each_key { |pipe| close(pipe) }
            return alarm.wait_readable(seconds / 10) if @writer.behind?

            ready, = IO.select([alarm, *@sources.keys], nil, nil, seconds)
            ready&.each { |pipe| read(pipe) if @sources.key?(pipe) }
          end

          # A line of the launcher's own, after the last words of the rank that it is about.
          def say(text, after:)
            @sources.select { |_, source| source.rank == after }.each_key { |pipe| read(pipe) }
            @writer.write(@err, "ignis-collective: #{text}\n")
          end

          # A rank's children may hold its pipes open for ever, so this takes only what is there.
          def finish(seconds)
            @sources.dup.each_key do |pipe|
              read(pipe)
              close(pipe)
            end
            @writer.finish(seconds)
          end

          private

          def read(pipe)
            text = @sources.key?(pipe) && pipe.read_nonblock(READ_BYTES, exception: false)
            return close(pipe) if text.nil?
            return unless text.is_a?(String)

            source = @sources[pipe]
            last = text.rindex("\n")
            source.begun << text
            return emit(source, source.begun.bytesize - text.bytesize + last + 1) if last

            emit(source, source.begun.bytesize) if source.begun.bytesize > LONGEST_LINE
          end

          def close(pipe)
            source = @sources.delete(pipe) or return
            emit(source, source.begun.bytesize)
            pipe.close
          end

          def emit(source, bytes)
            prefix = @tag ? "[#{source.rank}] " : ""
            lines = source.begun.slice!(0, bytes).lines.map { |line| "#{prefix}#{line.delete_suffix("\n")}\n" }
            @writer.write(source.target, lines.join)
          end
        end
      end
    end
  end
end
