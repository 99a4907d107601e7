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
          return Native.fold_floats(numbers.map(&:to_f), op) unless numbers.all?(Integer)

          case op
          when :sum then numbers.sum
          when :prod then numbers.inject(:*)
          when :avg then numbers.sum.fdiv(numbers.size)
          else numbers.public_send(op)
          end
        end
      end
    end
    private_constant :ValueReduction
  end
end
