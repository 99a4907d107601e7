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
          LINE = /\A(?:(?<name>.*?)(?<gap>[\s,;:=]"?))??"?(?<count>\d{1,3}(?:[,_]\d{3})+|\d+)"?[\s,;]?\z/
          # Matching a line takes time that grows with the square of its length.
          LONGEST_LINE = 1000
          # The name of a row that adds others up, such as "Total" or "Trainable params".
          SUMMARY = /\A(?:(?:grand|sub)[ -]?)?totals?(?: |_param|\z)|\A(?:non-)?trainable param/i
          # Such a row may also have one of these names, which a tensor could have too.
          POSSIBLE_SUMMARY = /\A(?:sum|all|overall|total|param)|params\z|parameters\z/i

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

            # One element count a line. Blank lines, comments, Excel's "sep=", a header and totals are passed over.
            def read(path)
              lines = numbered_lines(path).reject { |line, _| line.match?(/\A(#|sep=|[\s,;]*\z)/) }
              lines.shift unless lines.first&.first&.match?(/\d/)
              rows = lines.map { |line, number| row_in(line) || raise(ArgumentError, complaint(path, line, number)) }
              counts = without_totals(rows).map(&:last)
              counts.empty? ? raise(ArgumentError, "#{path} lists no sizes") : counts
            end

            private

            def numbered_lines(path)
              File.readlines(path, mode: "rt:bom|utf-8:utf-8").map.with_index(1) do |line, number|
                raise ArgumentError, "#{path}, line #{number}: this is not UTF-8 text" unless line.valid_encoding?

                [line.strip, number]
              end
            rescue SystemCallError, EncodingError => e
              raise ArgumentError, "cannot read #{path}: #{e.message.sub(/ @ .*/m, "")}"
            end

            # A line's name and count. Two numbers in a row may be a shape, or one number with a space or comma in it.
            def row_in(line)
              line = line.gsub(/[\s,;:=]{2,}/, " ")
              match = LINE.match(line) if line.size <= LONGEST_LINE
              return if !match || match[:name]&.match?(/(\A|[\s,;])[\d.]+\z/)
              return if match[:gap] == "," && match[:count].include?(",")

              [match[:name].to_s.delete("\"*"), match[:count].delete(",_").to_i]
            end

            # A spreadsheet's total often has no name, below rows that have one.
            def without_totals(rows)
              *above, (name, count) = rows = rows.reject { |row| row.first.match?(SUMMARY) }
              return rows unless above.any? && above.sum(&:last) == count

              is_total = name.empty? ? above.none? { _1.first.empty? } : above.size > 1 && name.match?(POSSIBLE_SUMMARY)
              is_total ? above : rows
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
