# frozen_string_literal: true

module Ignis
  module Collective
    class Plan
      # Chunks that lie side by side in one of a rank's buffers, or all of that buffer.
      class Chunk
        # +buffer+ is +:input+, +:output+ or +:scratch+. +index+ and +size+ count chunks.
        attr_reader :rank, :buffer, :index, :size

        def initialize(rank, buffer, index, size)
          @rank = rank
          @buffer = buffer
          @index = index
          @size = size
        end

        # One chunk, a Range of them, or a start and a count. Nothing counts from the end.
        def [](start, count = 1)
          first, length = start.is_a?(Range) ? bounds(start) : [start, count]
          unless [first, length].all?(Integer) && first >= 0 && length.positive? && first + length <= size
            given = [start.inspect, (count.inspect if count != 1)].compact.join(", ")
            raise PlanError, "#{Program.line}: [#{given}] is empty or out of range for #{self} (0 to #{size - 1})"
          end
          Chunk.new(rank, buffer, index + first, length)
        end

        def operand = [rank.id, buffer, index]
        def to_s = "rank #{rank.id}'s #{buffer}[#{index}#{"..#{index + size - 1}" if size > 1}]"
        def inspect = "#<#{self}>"

        private

        def bounds(range)
          first = range.begin || 0
          return [first, nil] unless first.is_a?(Integer) && (range.end || 0).is_a?(Integer)

          [first, (if range.end
                     range.end + (range.exclude_end? ? 0 : 1)
                   else
                     size
                   end) - first]
        end
      end
    end
  end
end
