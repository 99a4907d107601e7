# frozen_string_literal: true

module Ignis
  module Collective
    # Values as JSON. JSON.generate alone would send any other object as its +to_s+.
    module JsonValue
      DEEPEST = 100

      class << self
        def dump(value)
          load_library
          JSON.generate(plain(value, []), allow_nan: true, max_nesting: false)
        end

        def load(text, symbolize_names)
          load_library
          JSON.parse(text.dup.force_encoding(Encoding::UTF_8), allow_nan: true, max_nesting: DEEPEST, symbolize_names:)
        end

        # Raises unless the String would arrive as one that is equal to it. +path+ leads to it, for an error to name.
        def text(string, path)
          utf8 = String.new(string, encoding: Encoding::UTF_8)
          return utf8 if utf8.valid_encoding? && utf8 == string

          refuse(path, fault_of(string, utf8))
        end

        # A +path+ of keys as an error shows it, such as <tt>[:a][1]</tt>.
        def subscripts(path) = path.map { |key| "[#{key.inspect}]" }.join

        private

        def load_library = @load_library ||= TrapSafe.load_library("json") || true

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
          refuse(path, "is a Hash that compares its keys by identity; pass its to_a.to_h") if hash.compare_by_identity?
          hash.each_with_object({}) do |(key, value), table|
            refuse(path, "has the key #{key.inspect}; keys are Strings or Symbols") unless key in String | Symbol
            name = text(key.to_s, path)
            refuse(path, "has the key #{name.inspect} twice") if table.key?(name)
            table[name] = child(value, path, key)
          end
        end

        # +utf8+ has the String's bytes.
        def fault_of(string, utf8)
          if string.encoding != Encoding::BINARY && string.valid_encoding?
            return "is a String in #{string.encoding}, which would arrive changed; pass its encode(\"UTF-8\")"
          end

          fault = "is a String that is not text; send bytes with DistributedEnv, or as a tensor"
          utf8.valid_encoding? ? "#{fault}. If it is text, pass its dup.force_encoding(\"UTF-8\")" : fault
        end

        def refuse(path, fault)
          raise ArgumentError, "Only JSON values can be sent, but object#{subscripts(path)} #{fault}"
        end
      end
    end
    private_constant :JsonValue
  end
end
