# frozen_string_literal: true

module Ignis
  module Collective
    class DataParallel
      # Says how the ranks' models differ.
      module Differences
        LISTED = 8

        class << self
          def outline(named) = named.transform_values { |tensor| "#{tensor.dtype}#{tensor.shape}" }

          # +outlines+ has one a rank.
          def check(outlines)
            lines = outlines.flat_map(&:keys).uniq.sort.filter_map { |name| difference(name, outlines) }
            return if lines.empty?

            more = "\n  and #{lines.size - LISTED} more" if lines.size > LISTED
            raise MismatchError, "The ranks' models differ:#{lines.first(LISTED).map { "\n  #{_1}" }.join}#{more}"
          end

          private

          def difference(name, outlines)
            forms = outlines.each_index.group_by { |rank| outlines[rank].fetch(name, "missing") }
            return if forms.size == 1

            places = forms.map { |form, ranks| "#{form} on rank#{"s" if ranks.size > 1} #{ranks.join(", ")}" }
            "#{name} is #{places.join("; ")}"
          end
        end
      end
      private_constant :Differences
    end
  end
end
