# frozen_string_literal: true

module Ignis
  module Collective
    class DataParallel
      # The shares of a ShardedOptimizer's state that this process holds. Each is known by its place: the rank and the
      # number of ranks that it was cut for. The wrapped optimizer works on the one that is selected.
      #
      # There is one, except between a resharding and the next step. Then the old one is held too, so that the members
      # can go back to it if a newcomer leaves.
      class Shares
        LOST = "A rank has left or a step has failed, so the ShardedOptimizer's state is no longer whole. Make a new " \
               "DataParallel and a new ShardedOptimizer, and fill them with Checkpoint.load."
        OUTGROWN = "The ShardedOptimizer is cut for fewer ranks. After grow, call hand_over on every rank."

        # How often the state has been stepped. Shares belong together only if they agree in this.
        attr_reader :steps

        # +optimizer+ is the wrapped one, which still has whole parameters. No share is held until #hold.
        def initialize(shards, optimizer, replicas, lineage)
          @shards = shards
          @optimizer = optimizer
          @replicas = replicas
          @lineage = lineage
          @groups = optimizer.param_groups.map { |group| group[:params] }
          @held = {}
          @steps = 0
          cut_whole_state
        end

        def places = @held.keys
        def present_place = [@lineage.communicator.rank, @lineage.communicator.size]

        # The wrapped optimizer, the whole parameters of each group, and the selected share's Pieces by name.
        def parts = [@optimizer, @groups, @pieces]

        # The OptimizerState of the selected share.
        def state = OptimizerState.new(@shards.optimizer, @replicas.local.first.parameters, parts:)

        # Selects the share for the ranks that there are now, or raises. If it raises on no rank, the state is whole.
        def follow_ranks
          place = present_place
          unless @held.key?(place)
            raise CommunicatorError, @held.any? && places.all? { |_, size| size < place.last } ? OUTGROWN : LOST
          end

          select(place) unless @place == place && @changes == @lineage.changes
        end

        # Its state is empty unless it is held.
        def select(place)
          @held[@place] = selected_states if @held.key?(@place)
          @place = place
          @changes = @lineage.changes
          @pieces = @shards.cut(*place)
          table.clear
          @held[place]&.each { |name, state| table[@pieces[name].tensor] = state }
          give_pieces
        end

        # Declares the selected share complete.
        def hold(steps = @steps)
          @steps = steps
          @held[@place] = selected_states
        end

        # Frees the other shares at once, since Ruby's GC does not know how much memory they take.
        def keep_only(place = @place)
          (places - [place]).each do |other|
            states = @held.delete(other)
            states.values.flat_map(&:values).grep(::Torch::Tensor).each(&:set!) unless other == @place
          end
        end

        # A step that fails may have been made on only some ranks, so no share is held during the block.
        def step
          keep_only
          @held.clear
          yield
          @steps += 1
          @held[@place] = nil
        end

        private

        def table = OptimizerState.table_of(@optimizer)
        def selected_states = OptimizerState.states_of(@optimizer, @pieces)

        def give_pieces
          by_id = @shards.parameters.to_h { |name, parameter| [parameter.__id__, @pieces[name]&.tensor] }
          @optimizer.param_groups.zip(@groups) do |group, parameters|
            group[:params] = parameters.filter_map { |parameter| by_id[parameter.__id__] } if parameters
          end
        end

        # Adagrad has a state from the start, and the program may give an optimizer that has already stepped.
        def cut_whole_state
          whole = @shards.parameters.transform_values { |parameter| table.delete(parameter) }
          select(present_place)
          @pieces.each do |name, piece|
            table[piece.tensor] = whole[name].transform_values { |value| cut_value(value, piece) } if whole[name]
          end
        end

        def cut_value(value, piece)
          value.is_a?(::Torch::Tensor) ? value.reshape([-1]).narrow(0, piece.start, piece.tensor.numel).clone : value
        end
      end
      private_constant :Shares
    end
  end
end
