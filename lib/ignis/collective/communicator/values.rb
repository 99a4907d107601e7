# frozen_string_literal: true

require_relative "../json_value"
require_relative "../value_codec"
require_relative "../value_reduction"

module Ignis
  module Collective
    class Communicator
      # Collectives on plain Ruby values. They come after earlier calls, but use no GPU and wait for none.
      module Values
        include Arguments

        # Reduces one number a rank, and returns the result. Integers stay exact, but their +:avg+ is a Float. true and
        # false take +:min+ and +:max+. Hashes are reduced key by key, each key over the ranks that have it. With
        # several local ranks, give an Array of one value each, or one that they all have.
        #
        #   all_reduce_value(3.5, op: :avg)
        #   all_reduce_value({ right: 41, seen: 50 })
        def all_reduce_value(value = nil, op: :sum, **unknown)
          strings = gather_strings do
            check_keywords(unknown)
            unless REDUCTION_OPS.include?(op)
              raise ArgumentError, "Invalid reduction op: #{op}. Valid: #{REDUCTION_OPS}"
            end

            own = value.is_a?(Array) ? value : [value] * @local_size
            raise ArgumentError, "Expected one number a local rank, got #{own.size}" if own.size != @local_size

            [Native.value_subject(op), own.map { |one| ValueCodec.dump(one, op) }.join("\n")]
          end
          reduce_strings(strings, op)
        end

        # The JSON value of the process that has rank +root+. What the others pass is ignored. Every process gets a
        # copy, in which Symbols have become Strings; with +symbolize_names+, all keys are Symbols.
        def broadcast_object(object = nil, root: 0, symbolize_names: false, **unknown)
          strings = gather_strings do
            check_keywords(unknown)
            ["broadcast_object with root #{check_rank(root)}", local?(root) ? JsonValue.dump(object) : ""]
          end
          JsonValue.load(strings[process_of(root)], symbolize_names)
        end

        # Every process's JSON value, in the order of their ranks.
        def all_gather_object(object = nil, symbolize_names: false, **unknown)
          strings = gather_strings do
            check_keywords(unknown)
            ["all_gather_object", JsonValue.dump(object)]
          end
          strings.map { |text| JsonValue.load(text, symbolize_names) }
        end

        private

        # Each String has a line for each rank of one process. The fast path calls this too.
        def reduce_strings(strings, op)
          lines = strings.flat_map { |string| string.split("\n") }
          ValueReduction.reduce(lines.map { |line| ValueCodec.load(line) }, op)
        end

        def check_keywords(unknown)
          return if unknown.empty?

          raise ArgumentError, "unknown keyword: #{unknown.keys.first.inspect}. A Hash to send needs its braces."
        end
      end
      private_constant :Values
    end
  end
end
