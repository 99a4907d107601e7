# frozen_string_literal: true

module Ignis
  module Collective
    module CLI
      module Bench
        # The numbers in a benchmark's tensors. They repeat with a prime period, so that Ruby can work out the
        # result for any size, and they are so small that every partial result is exact in any order.
        class Pattern
          PERIOD = 251
          PERIODS_IN_A_PIECE = 4096
          # What +:mulsum+ multiplies the sum by.
          SCALE = 0.5
          # The largest whole number up to which a dtype holds them all, where that is below 2048.
          EXACT_UP_TO = { float8_e5m2: 8, float8_e4m3: 16, int8: 127, uint8: 255, bfloat16: 256 }.freeze

          # One rank's share of tensor +index+.
          def self.input(dtype, op, rank, ranks, index)
            random = Random.new((index * Native::MAX_RANKS) + rank)
            most = EXACT_UP_TO.fetch(dtype, 2048)
            numbers = Array.new(PERIOD) do |position|
              takes_part = (position + rank) % ranks < 3
              next takes_part ? random.rand(1..2) : 1 if op == :prod
              next random.rand(1..most) unless %i[sum avg mulsum].include?(op)
              next random.rand(1..(most / ranks)) if most >= 2 * ranks

              takes_part ? random.rand(1..2) : 0
            end
            new(numbers, dtype)
          end

          def self.reduction(patterns, dtype, op)
            numbers = patterns.map(&:numbers).transpose.map do |column|
              next column.inject(:*) if op == :prod
              next column.sum * SCALE if op == :mulsum
              next column.public_send(op) unless op == :avg

              dtype.match?(/float/) ? column.sum.fdiv(column.size) : column.sum / column.size
            end
            new(numbers, dtype)
          end

          attr_reader :numbers

          def initialize(numbers, dtype)
            @numbers = numbers
            @dtype = dtype
            @period = Buffer.from(numbers, dtype:).to_binary
          end

          # The pattern as it goes on from element +offset+.
          def from(offset) = Pattern.new(numbers.rotate(offset % PERIOD), @dtype)

          def write(buffer)
            done = [buffer.size, PERIOD].min
            buffer.slice(0, done).copy_from(binary(done))
            while done < buffer.size
              count = [done, buffer.size - done].min
              buffer.slice(done, count).copy_from(buffer.slice(0, count))
              done += count
            end
          end

          # The number of elements that differ from the pattern.
          def count_wrong(buffer)
            piece = [buffer.size, PERIOD * PERIODS_IN_A_PIECE].min
            expected = binary(piece)
            found = expected.dup
            (0...buffer.size).step([piece, 1].max).sum do |offset|
              count = [piece, buffer.size - offset].min
              expected, found = Array.new(2) { binary(count) } if count < piece
              Buffer.wrap(found, dtype: @dtype).copy_from(buffer.slice(offset, count))
              found == expected ? 0 : differences(found, expected)
            end
          end

          private

          def element_bytes = @period.bytesize / PERIOD

          def binary(count) = (@period * ((count / PERIOD) + 1)).byteslice(0, count * element_bytes)

          def differences(found, expected)
            format = { 1 => "C*", 2 => "S*", 4 => "L*", 8 => "Q*" }.fetch(element_bytes)
            found.unpack(format).zip(expected.unpack(format)).count { |one, other| one != other }
          end
        end
      end
    end
  end
end
