# frozen_string_literal: true

module Ignis
  module Collective
    class Replicas
      # The first collective of DataParallel.new, ShardedOptimizer.new and hand_over. The three share it, so that a
      # process can tell whether all ranks are making an object, or the others have theirs and wait in hand_over.
      module RollCall
        # A rank that makes any other call instead reads this in its MismatchError.
        SUBJECT = "DataParallel.new, ShardedOptimizer.new or hand_over (after grow, every rank must call hand_over)"

        class << self
          # For a constructor: whether other ranks are in hand_over. The block checks its arguments.
          def late?(communicator)
            answers = gather(communicator) do
              yield
              ""
            end
            !answers.all?(&:empty?)
          end

          # For hand_over: answers the newcomers' constructors until all ranks have come. Returns each one's JSON value
          # of the block.
          def await_all(communicator)
            own = nil
            loop do
              answers = gather(communicator) { own ||= JsonValue.dump(yield) }
              return answers.map { |answer| JsonValue.load(answer, false) } if answers.none?(&:empty?)
            end
          end

          private

          def gather(communicator) = communicator.__send__(:gather_strings) { [SUBJECT, yield] }
        end
      end
    end
  end
end
