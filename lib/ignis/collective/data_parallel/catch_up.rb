# frozen_string_literal: true

module Ignis
  module Collective
    class DataParallel
      # Gives the ranks that left a join early the model, optimizers and schedulers that went on without them.
      class CatchUp
        AMBIGUOUS = "Several optimizers of one class have the same parameters. Give join the one in use, as optimizer:"

        # +given+ are the optimizers that the program has named, if any. Those of +shards+ have stepped on every rank.
        def initialize(replicas, given, shards)
          @replicas = replicas
          @given = given
          @shards = shards
        end

        # A rank that has followed the others has used no gradient since.
        def run(root, has_followed, with_buffers)
          @shards.each(&:drop_mean)
          @replicas.local.first.gradients.compact.each { |gradient| gradient.detach.zero! } if has_followed
          @replicas.broadcast("join", root, &(with_buffers ? :parameters_and_buffers : :parameters))
          copy_optimizers(root)
        end

        private

        def copy_optimizers(root)
          states = @replicas.guarded { own_states }
          outlines = @replicas.gather_values("join") { [states.map(&:outline)] }
          unless outlines.map { |list| list.map { |outline| outline.slice("class", "groups") } }.uniq.one?
            raise MismatchError, "The ranks have different optimizers. Give join the one in use, as optimizer:"
          end

          states.zip(outlines[root]) { |state, outline| copy(state, outline, root) }
        end

        # In an order that all ranks share.
        def own_states
          named = @replicas.local.first.parameters
          GC.start if @given.empty?
          optimizers = @given.empty? ? OptimizerState.find(named) : OptimizerState.find(named) & @given
          optimizers += @shards.map(&:optimizer)
          states = optimizers.map { |one| OptimizerState.new(one, named, skips_others: true) }
          by_identity = states.group_by { |state| state.identity.to_s }
          raise ArgumentError, AMBIGUOUS unless by_identity.values.all?(&:one?)

          by_identity.sort_by(&:first).flat_map(&:last)
        end

        def copy(state, outline, root)
          return state.adopt_settings(outline) if state.sharded?

          state.adopt(outline) unless @replicas.communicator.rank == root
          @replicas.broadcast("join", root) { state.tensors.transform_values(&:tensor).sort_by(&:first).to_h }
        end
      end
      private_constant :CatchUp
    end
  end
end
