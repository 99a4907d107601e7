# frozen_string_literal: true

module Ignis
  module Collective
    module CLI
      # Reads a flag's value as a whole number.
      module WholeNumber
        # +range+ may be endless. +alternatives+ tells, in the error, what else the flag takes.
        def self.parse(text, range, flag, alternatives = "")
          return text.to_i if text.match?(/\A\d+\z/) && range.cover?(text.to_i)

          allowed = range.end ? "from #{range.min} to #{range.max}" : "of at least #{range.min}"
          raise ArgumentError, "#{flag} takes a whole number #{allowed}#{alternatives}, got #{text.inspect}"
        end
      end
    end
  end
end
