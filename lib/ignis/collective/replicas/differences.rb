# frozen_string_literal: true

module Ignis
  module Collective
    class Replicas
      # Says how the ranks' models differ.
      module Differences
        LISTED = 8

        class << self
          def outline(named) = named.transform_values { |tensor| "#{tensor.dtype}#{tensor.shape}" }

          # One word, which is the same for equal outlines.
          def digest(named) = Native.checksum([outline(named).flatten.join("\n")]).to_s(36)

          # +outlines+ has one a rank.
          def check(outlines, heading)
            complain(heading, outlines.flat_map(&:keys).uniq.sort.filter_map { |name| difference(name, outlines) })
          end

          # Raises unless there are no +lines+.
          def complain(heading, lines)
            return if lines.empty?

            more = "\n  and #{lines.size - LISTED} more" if lines.size > LISTED
            raise MismatchError, "#{heading}:#{lines.first(LISTED).map { "\n  #{_1}" }.join}#{more}"
          end

          def on_ranks(ranks) = "on rank#{"s" if ranks.size > 1} #{ranks.join(", ")}"

          private

          def difference(name, outlines)
            forms = outlines.each_index.group_by { |rank| outlines[rank].fetch(name, "missing") }
            return if forms.size == 1

            places = forms.map { |form, ranks| "#{form} #{on_ranks(ranks)}" }
            "#{name} is #{places.join("; ")}"
          end
        end
      end
    end
  end
end
