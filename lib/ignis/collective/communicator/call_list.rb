# frozen_string_literal: true

module Ignis
  module Collective
    class Communicator
      # The calls of one group. It takes them as the engine does, and keeps them until the group ends.
      class CallList
        Call = Struct.new(:kind, :inputs, :outputs, :ranks, :nbytes, :op, :scale, :dtype)
        MESSAGES = %i[exchange send_recv].freeze

        # The one that all the calls have.
        attr_reader :stream

        def initialize
          @calls = []
          @capture = CapturedTensors.current
        end

        def reduce(kind, inputs, outputs, root, *options)
          op, scale, dtype, *rest = options
          add(Call.new(kind, inputs.dup, outputs.dup, root, nil, op, scale, dtype), *rest)
        end

        def transfer(kind, inputs, outputs, ranks, *options)
          nbytes, dtype, *rest = options
          add(Call.new(kind, inputs.dup, outputs.dup, ranks, nbytes, :sum, nil, dtype), *rest)
        end

        def to_a = @calls.map(&:to_a)

        # The pairs of ranks to tell if the group is refused, as Refusals takes them. Nil if it has a collective.
        def pairs = (message_pairs if only_messages?)

        # As FiberRaces takes them.
        def channels = only_messages? ? message_pairs : message_pairs + FiberRaces::COLLECTIVES

        private

        def only_messages? = @calls.all? { |call| MESSAGES.include?(call.kind) }

        def message_pairs
          messages = @calls.select { |call| MESSAGES.include?(call.kind) }
          sends = messages.flat_map { |call| call.inputs.empty? ? [] : call.ranks.first }
          recvs = messages.flat_map { |call| call.kind == :send_recv ? call.ranks.first : call.ranks[1] }
          [sends, recvs]
        end

        def add(call, algorithm, stream, async)
          raise ArgumentError, "A call in a group takes no async:. Its result is ready when the group returns." if async
          raise ArgumentError, "A call in a group takes no algorithm:. The group chooses." unless algorithm == :auto
          raise ArgumentError, "All calls in a group must have the same stream:" if @calls.any? && stream != @stream
          unless CapturedTensors.current.equal?(@capture)
            raise CaptureError, "A group's calls are made after a capture within it has ended. Capture the whole group."
          end

          @stream = stream
          @calls << call
          nil
        end
      end
      private_constant :CallList
    end
  end
end
