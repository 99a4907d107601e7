# frozen_string_literal: true

require_relative "json_value"

module Ignis
  module Collective
    # The arithmetic of +all_reduce_value+. Every process does the same, in rank order, as with tensors.
    module ValueReduction
      class << self
        # +path+ has the keys that lead to these values.
        def reduce(values, op, path = nil)
          return reduce_numbers(values, op) if values.all?(Numeric)
          return reduce_hashes(values, op, path) if values.all?(Hash)
          return op == :min ? values.all? : values.any? if values.all? { |value| value in true | false }

          kinds = values.any?(Hash) ? "both Hashes and single values" : "both numbers and bools"
          place = " at #{JsonValue.subscripts(path)}" if path
          raise MismatchError, "The ranks gave all_reduce_value #{kinds}#{place}: #{values}"
        end

        private

        # The keys come in the order in which the ranks bring them.
        def reduce_hashes(hashes, op, path)
          by_key = {}
          hashes.each { |hash| hash.each { |key, value| (by_key[key] ||= []) << value } }
          by_key.to_h { |key, values| [key, reduce(values, op, [*path, key])] }
        end

        def reduce_numbers(numbers, op)
          numbers = numbers.map(&:to_f) unless numbers.all?(Integer)
          case op
          when :sum then numbers.inject(:+)
          when :prod then numbers.inject(:*)
          when :avg then numbers.inject(:+).fdiv(numbers.size)
          else extreme(numbers, op)
          end
        end

        def extreme(numbers, op)
          return Float::NAN if numbers.any? { |number| number.is_a?(Float) && number.nan? }

          numbers.public_send(op == :min ? :min_by : :max_by) { |number| [number, number.zero? ? 1.0 / number : 0] }
        end
      end
    end
    private_constant :ValueReduction
  end
end
