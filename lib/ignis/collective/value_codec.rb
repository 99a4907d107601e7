# frozen_string_literal: true

require_relative "json_value"

module Ignis
  module Collective
    # What +all_reduce_value+ takes, as one line of text: a number, a bool, or a Hash of such values. A Hash is a JSON
    # list of its entries, in which every key keeps its class.
    module ValueCodec
      WORDS = { "true" => true, "false" => false, "nil" => nil }.freeze
      # Each level of a Hash takes two of JSON.
      DEEPEST = 32

      class << self
        def dump(value, op) = value.is_a?(Hash) ? JsonValue.dump(encode_hash(value, op, [])) : encode_number(value, op)
        def load(line) = line.start_with?("[") ? decode_hash(JsonValue.load(line, false)) : decode_word(line)

        private

        # +path+ has the keys that lead to the Hash.
        def encode_hash(hash, op, path)
          check_depth(path.size)
          entries = hash.map do |key, value|
            below = [*path, key]
            encoded = value.is_a?(Hash) ? encode_hash(value, op, below) : encode_number(value, op, below)
            [encode_key(key, path, 0), encoded]
          end
          return entries unless hash.compare_by_identity? && hash.keys.uniq.size < hash.size

          raise ArgumentError, "The Hash compares its keys by identity, and has two that are equal"
        end

        def encode_number(number, op, path = nil)
          case number
          when Integer then number.to_s
          when Float, Rational then Native.encode_float(number.to_f)
          when true, false
            %i[min max].include?(op) or raise ArgumentError, "true and false take only op: :min (all) and :max (any)"
            number.to_s
          else
            place = " at #{JsonValue.subscripts(path)}" if path
            raise ArgumentError, "Expected an Integer or a Float#{place}, got #{number.class}. " \
                                 "Of a tensor, pass its item."
          end
        end

        def encode_key(key, path, depth)
          check_depth(depth)
          case key
          when String then "'#{JsonValue.text(key, [*path, key])}"
          when Symbol then ":#{JsonValue.text(key.name, [*path, key])}"
          when Integer, true, false, nil then key.inspect
          when Float then Native.encode_float(key)
          when Array then key.map { |part| encode_key(part, path, depth + 1) }
          else raise ArgumentError, "Expected keys that are Strings, Symbols, Integers, Floats, bools, nil or Arrays " \
                                    "of those, got #{key.class}"
          end
        end

        def check_depth(depth)
          raise ArgumentError, "The Hash contains itself, or is nested over #{DEEPEST} deep" if depth >= DEEPEST
        end

        def decode_hash(entries)
          entries.to_h { |key, value| [decode_key(key), value.is_a?(Array) ? decode_hash(value) : decode_word(value)] }
        end

        def decode_key(key) = key.is_a?(Array) ? key.map { |part| decode_key(part) } : decode_word(key)

        def decode_word(word)
          return WORDS[word] if WORDS.key?(word)

          case word[0]
          when "f" then Native.decode_float(word)
          when "'" then word[1..]
          when ":" then word[1..].to_sym
          else word.to_i
          end
        end
      end
    end
    private_constant :ValueCodec
  end
end
