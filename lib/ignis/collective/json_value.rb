# frozen_string_literal: true

module Ignis
  module Collective
    # Values as JSON. JSON.generate alone would send any other object as its +to_s+.
    module JsonValue
      DEEPEST = 100

      class << self
        def dump(value)
          require "json"
          JSON.generate(plain(value, []), allow_nan: true, max_nesting: false)
        end

        def load(text, symbolize_names)
          require "json"
          JSON.parse(text.dup.force_encoding(Encoding::UTF_8), allow_nan: true, max_nesting: DEEPEST, symbolize_names:)
        end

        private

        # +path+ leads to the value, for an error to name.
        def plain(value, path)
          case value
          when nil, true, false, Integer, Float then value
          when String, Symbol then text(value.to_s, path)
          when Array then within(path) { value.map.with_index { |element, index| child(element, path, index) } }
          when Hash then within(path) { table(value, path) }
          else refuse(path, "is #{Kernel.instance_method(:class).bind_call(value)}; convert it, as with to_a or to_s")
          end
        end

        def within(path)
          path.size < DEEPEST ? yield : refuse(path.first(1), "contains itself, or is nested over #{DEEPEST} deep")
        end

        def child(value, path, key) = plain(value, path.push(key)).tap { path.pop }

        def table(hash, path)
          hash.each_with_object({}) do |(key, value), table|
            refuse(path, "has the key #{key.inspect}; keys are Strings or Symbols") unless key in String | Symbol
            name = text(key.to_s, path)
            refuse(path, "has the key #{name.inspect} twice") if table.key?(name)
            table[name] = child(value, path, key)
          end
        end

        def text(string, path)
          utf8 = String.new(string)
          utf8.encoding == Encoding::BINARY ? utf8.force_encoding(Encoding::UTF_8) : utf8.encode!(Encoding::UTF_8)
          utf8.valid_encoding? ? utf8 : raise(EncodingError)
        rescue EncodingError
          refuse(path, "is a String that is not text; send bytes with DistributedEnv, or as a tensor")
        end

        def refuse(path, fault)
          raise ArgumentError, "Only JSON values can be sent, but object#{path.map { "[#{_1.inspect}]" }.join} #{fault}"
        end
      end
    end
    private_constant :JsonValue
  end
end
