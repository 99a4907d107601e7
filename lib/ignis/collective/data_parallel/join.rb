# frozen_string_literal: true

module Ignis
  module Collective
    class DataParallel
      # Lets ranks run out of batches at different steps. The ranks that go on announce each call of training, and those
      # that have finished make it too, with no gradients of their own.
      class Join
        SUBJECT = "the next step of join, within which only DataParallel, ShardedOptimizer and SyncBatchNorm make calls"

        # Runs the block as a join. +break+ and +return+ end it as its last line does.
        def self.run(lineage, optimizers)
          join = lineage.join = new(lineage, optimizers)
          yield
        rescue Exception # rubocop:disable Lint/RescueException
          join = nil
          raise
        ensure
          join ? join.finish : lineage.join = nil
        end

        def initialize(lineage, optimizers)
          @lineage = lineage
          @optimizers = optimizers
          @has_finished = false
          @last_rank = nil
          @models = []
        end

        def finished? = @has_finished

        # Whether some rank has finished before the others.
        def uneven? = !@last_rank.nil?

        # +action+ is a name and JSON values.
        def announce(*action) = (exchange(action) unless @has_finished)

        # Follows the others until all have finished, and then gives every rank what the last ones have trained.
        def finish
          @has_finished = true
          has_followed = false
          while (action = exchange(nil))
            has_followed = true
            follow(*action)
          end
          @lineage.join = nil
          @models.each { |number| model(number).__send__(:catch_up, @last_rank, @optimizers, has_followed) }
        ensure
          @lineage.join = nil
        end

        private

        def communicator = @lineage.communicator
        def model(number) = @lineage.models[number]

        # Returns the action of the ranks that have not finished.
        def exchange(own)
          texts = communicator.__send__(:gather_strings) { [SUBJECT, own ? JsonValue.dump(own) : ""] }
          actions = texts.reject(&:empty?).uniq
          raise MismatchError, "Within join, the ranks make different calls: #{actions.join(" and ")}" if actions[1]
          return if actions.empty?

          action = JsonValue.load(actions.first, false)
          note_uneven(texts.index(actions.first), *action) if texts.any?(&:empty?)
          action
        end

        def note_uneven(rank, name, number, *)
          @last_rank = rank
          @models |= [number] if name == "sync_gradients"
        end

        def follow(name, number, *arguments)
          return model(number).__send__(:follow, name, *arguments) unless name == "sum"

          communicator.all_reduce(Buffer.zeros(number, dtype: :float64, device: communicator.device)).free
        end
      end
      private_constant :Join
    end
  end
end
