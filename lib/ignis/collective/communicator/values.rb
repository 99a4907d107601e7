# frozen_string_literal: true

require_relative "../json_value"

module Ignis
  module Collective
    class Communicator
      # Collectives on plain Ruby values. They come after earlier calls, but use no GPU and wait for none.
      module Values
        include Arguments

        # Reduces one number a rank, and returns the result. Integers stay exact, but their +:avg+ is a Float. true and
        # false take +:min+ and +:max+. With several local ranks, give an Array of one each, or one that they all have.
        #
        #   all_reduce_value(3.5, op: :avg)
        def all_reduce_value(value, op: :sum)
          strings = gather_strings do
            unless REDUCTION_OPS.include?(op)
              raise ArgumentError, "Invalid reduction op: #{op}. Valid: #{REDUCTION_OPS}"
            end

            own = value.is_a?(Array) ? value : [value] * @local_size
            raise ArgumentError, "Expected one number a local rank, got #{own.size}" if own.size != @local_size

            ["all_reduce_value with op :#{op}", own.map { |number| encode_number(number, op) }.join(" ")]
          end
          fold_values(strings.flat_map(&:split).map { |text| decode_number(text) }, op)
        end

        # The JSON value of the process that has rank +root+. What the others pass is ignored. Every process gets a
        # copy, in which Symbols have become Strings; with +symbolize_names+, all keys are Symbols.
        def broadcast_object(object = nil, root: 0, symbolize_names: false, **unknown)
          strings = gather_strings do
            check_keywords(unknown)
            ["broadcast_object with root #{check_rank(root)}", local?(root) ? JsonValue.dump(object) : ""]
          end
          after_call { JsonValue.load(strings[root / @local_size], symbolize_names) }
        end

        # Every process's JSON value, in the order of their ranks.
        def all_gather_object(object = nil, symbolize_names: false, **unknown)
          strings = gather_strings do
            check_keywords(unknown)
            ["all_gather_object", JsonValue.dump(object)]
          end
          after_call { strings.map { |text| JsonValue.load(text, symbolize_names) } }
        end

        private

        def check_keywords(unknown)
          return if unknown.empty?

          raise ArgumentError, "unknown keyword: #{unknown.keys.first.inspect}. A Hash to send needs its braces."
        end

        def encode_number(number, op)
          case number
          when Integer then number.to_s
          when Float, Rational then "f#{[number.to_f].pack("G").unpack1("H*")}"
          when true, false
            %i[min max].include?(op) or raise ArgumentError, "true and false take only op: :min (all) and :max (any)"
            number.to_s
          else raise ArgumentError, "Expected an Integer or a Float, got #{number.class}. Of a tensor, pass its item."
          end
        end

        def decode_number(text)
          return text == "true" if %w[true false].include?(text)

          text.start_with?("f") ? [text[1..]].pack("H*").unpack1("G") : text.to_i
        end

        # In rank order, as tensors are folded.
        def fold_values(values, op)
          return fold_truths(values, op) unless values.all?(Numeric)

          values = values.map(&:to_f) unless values.all?(Integer)
          case op
          when :sum then values.inject(:+)
          when :prod then values.inject(:*)
          when :avg then values.inject(:+).fdiv(values.size)
          else extreme(values, op)
          end
        end

        def extreme(numbers, op)
          return Float::NAN if numbers.any? { |number| number.is_a?(Float) && number.nan? }

          numbers.public_send(op == :min ? :min_by : :max_by) { |number| [number, number.zero? ? 1.0 / number : 0] }
        end

        def fold_truths(values, op)
          return op == :min ? values.all? : values.any? if values.none?(Numeric)

          after_call { raise MismatchError, "The ranks gave all_reduce_value both numbers and bools: #{values}" }
        end
      end
      private_constant :Values
    end
  end
end
