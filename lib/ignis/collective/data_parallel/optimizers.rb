# frozen_string_literal: true

module Ignis
  module Collective
    class DataParallel
      # Finds the optimizers of one model, and gives every rank the state that they have on one.
      class Optimizers
        # +subject+ names the call. +given+ are the plain optimizers that the program has named; with none, all count.
        def initialize(replicas, subject, given, shards)
          @replicas = replicas
          @subject = subject
          @given = given
          @shards = shards
        end

        # Raises in every process unless all have the same optimizers. It comes before the other calls.
        def compare
          @states = @replicas.guarded { own_states }
          @outlines = @replicas.gather_values(@subject) do
            [@states.map { |state| state.outline.merge("sharded" => state.sharded?) }]
          end
          kinds = @outlines.map { |list| list.map { |outline| outline.slice("class", "groups", "sharded") } }
          other = kinds.index { |kind| kind != kinds.first } or return
          raise MismatchError, "The ranks have different optimizers: #{describe(kinds.first)} on rank 0, and " \
                               "#{describe(kinds[other])} on rank #{other}. Make them of the same parameters in the " \
                               "same groups, and give #{@subject} the one in use, as optimizer:"
        end

        # Raises in every process if one has no schedulers that could go on as the root's do.
        def compare_schedulers(root)
          all = @replicas.gather_values(@subject) { [@states.map(&:scheduler_kinds)] }
          all.each_with_index do |lists, rank|
            own, roots = lists.zip(all[root]).find { |one, other| (other - one).any? || one.empty? != other.empty? }
            next unless own

            raise MismatchError, "An optimizer's schedulers are #{roots} on rank #{root}, but #{own} on rank " \
                                 "#{rank}. Make the same ones before #{@subject}."
          end
        end

        # Whether this rank's plain optimizers have counted the same steps as the root's.
        def level_with?(root)
          counts = @outlines.values_at(root, @replicas.communicator.rank).map do |list|
            list.filter_map { |outline| outline["state"] unless outline["sharded"] }
          end
          counts.first == counts.last
        end

        # Of a ShardedOptimizer it copies only the settings and the schedulers.
        def copy(root)
          @states.zip(@outlines[root]) do |state, outline|
            next state.adopt_settings(outline) if state.sharded?

            @replicas.guarded { state.adopt(outline) } unless @replicas.communicator.rank == root
            @replicas.deliver(@subject, root) { state.tensors.transform_values(&:tensor).sort_by(&:first).to_h }
          end
        end

        private

        # In an order that all ranks share.
        def own_states
          named = @replicas.local.first.parameters
          GC.start if @given.empty?
          plain = @given.empty? ? OptimizerState.find(named) : OptimizerState.find(named) & @given
          states = plain.map { |one| OptimizerState.new(one, named, skips_others: true) }
          by_identity = (states + @shards.map { |one| one.shares.state }).group_by { |state| state.identity.to_s }
          return by_identity.sort_by(&:first).flat_map(&:last) if by_identity.values.all?(&:one?)

          raise ArgumentError, "Several optimizers of one class have the same parameters. Give #{@subject} the one " \
                               "in use, as optimizer:"
        end

        def describe(kinds)
          texts = kinds.map do |kind|
            "#{"a sharded " if kind["sharded"]}#{kind["class"]} with groups of #{kind["groups"].map(&:size)} parameters"
          end
          texts.empty? ? "none" : texts.join(" and ")
        end
      end
      private_constant :Optimizers
    end
  end
end
