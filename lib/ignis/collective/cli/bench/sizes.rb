# frozen_string_literal: true

module Ignis
  module Collective
    module CLI
      module Bench
        # The sizes to run: a sweep, or a model's tensors.
        module Sizes
          DEFAULT = 32 << 20
          MOST_STEPS = 100_000
          # An optional name, then the count, which may group its thousands.
          LINE = /\A(?:(?<name>.*?)[\s,;:=]+)??"?(?<count>\d{1,3}(?:[,_]\d{3})+|\d+)"?[\s,;]*\z/

          class << self
            def parse(text)
              number, unit = text.match(/\A(\d+(?:\.\d+)?)(?:([KMG])i?)?B?\z/i)&.captures
              raise ArgumentError, "#{text.inspect} is not a size such as 8, 1K or 256M" unless number

              (number.to_r * (1024**" KMG".index(unit&.upcase || " "))).to_i
            end

            def sweep(min, max, step, factor)
              min ||= [DEFAULT, max].compact.min
              max ||= [DEFAULT, min].max
              raise ArgumentError, "--minbytes (#{min}) is above --maxbytes (#{max})" if min > max

              sizes = Enumerator.produce(min) { |size| factor > 1 ? [size * factor, 1].max : size + step }
              sizes = sizes.lazy.take_while { |size| size <= max }.first(MOST_STEPS + 1)
              raise ArgumentError, "over #{MOST_STEPS} sizes: raise -i, or use -f" if sizes.size > MOST_STEPS

              sizes
            end

            # One element count a line. Blank lines, comments and a header are passed over.
            def read(path)
              lines = numbered_lines(path).reject { |line, _| line.match?(/\A(#|[\s,;]*\z)/) }
              lines.shift unless lines.first&.first&.match?(/\d/)
              raise ArgumentError, "#{path} lists no sizes" if lines.empty?

              lines.map { |line, number| count_in(line) || raise(ArgumentError, complaint(path, line, number)) }
            end

            private

            def numbered_lines(path)
              text = File.read(path, mode: "rb:bom|utf-8").encode("UTF-8", invalid: :replace).scrub
              text.split(/\r\n|\r|\n/).map(&:strip).each.with_index(1).to_a
            rescue SystemCallError => e
              raise ArgumentError, "cannot read #{path}: #{e.class.new.message}"
            end

            # Two numbers in a row may be a shape, or one number with spaces in it.
            def count_in(line)
              match = LINE.match(line)
              match[:count].delete(",_").to_i if match && !match[:name]&.match?(/(\A|[\s,;])[\d.]+\z/)
            end

            def complaint(path, line, number)
              "#{path}, line #{number}: expected an optional name and one element count, got #{line[0, 60].inspect}"
            end
          end
        end
      end
    end
  end
end
