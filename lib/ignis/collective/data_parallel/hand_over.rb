# frozen_string_literal: true

module Ignis
  module Collective
    class DataParallel
      # Gives every rank one rank's model and optimizers, and knows whether this process still lacks them.
      #
      # All checks come before anything is written. A rank that is level with the root only has its values overwritten
      # by equal ones, so a hand-over that fails at any point leaves it able to train, and to be the next root.
      class HandOver
        SUBJECT = "hand_over"
        NOT_YET = "This rank has not got the job's weights and optimizer yet. Call hand_over on every rank first. " \
                  "If that has found something lost, make a new DataParallel."
        NO_SOURCE = "No rank that is left has the job's weights. Make a new DataParallel, and use Checkpoint.load."
        MODELS_DIFFER = "hand_over needs the same model on every rank, so start a newcomer with the job's own script " \
                        "and settings. The models differ"
        ORDERS_DIFFER = "The ranks are handing over different models. Call hand_over for each, in the same order."

        # +is_newcomer+ if the other ranks had made their DataParallel before this one.
        def initialize(replicas, lineage, is_newcomer, has_overlap)
          @replicas = replicas
          @lineage = lineage
          @is_newcomer = is_newcomer
          @has_overlap = has_overlap
          @is_whole = !is_newcomer
        end

        # For a DataParallel that all ranks make together. If all are still waiting for the job's weights, the members
        # have died before handing them over, and training would go on from a newcomer's first values.
        def check_common_start
          raise_no_source if communicator.all_gather_object(@lineage.awaits_weights).all?
          @lineage.awaits_weights = false
        end

        def check_whole = (raise CommunicatorError, NOT_YET unless @is_whole)

        # Returns the root's +state+. +buckets+ is nil without overlap and sharding.
        def run(given, state, root, buckets, with_buffers)
          shards = buckets&.shards || []
          reports = meet(given, root, shards)
          root = choose_root(reports)
          optimizers = compare(reports, root, given, shards)
          reshardings = shards.map { |one| Resharding.new(@replicas, one.shares, root).tap(&:find_sources) }
          state, frozen = values_of(root, state)

          @is_whole &&= reports[root]["checksum"] == reports[rank]["checksum"] && optimizers.level_with?(root)
          buckets&.drain
          copy_model(root, frozen, with_buffers)
          reshardings.each(&:run)
          optimizers.copy(root)
          finish(buckets)
          state
        end

        private

        def communicator = @replicas.communicator
        def rank = communicator.rank
        def replica = @replicas.local.first

        # Returns what each rank says of itself.
        def meet(given, root, shards)
          Replicas::RollCall.await_all(communicator) do
            check_arguments(given, root, shards)
            shards.each(&:drop_mean)
            { number: @replicas.number, joined_at: @lineage.joined_at || 0, root:, whole: @is_whole,
              overlap: @has_overlap, checksum: Replicas::Checksum.of(replica.parameters.values),
              layout: Native.checksum([shards.map(&:layout).inspect]) }
          end
        end

        def check_arguments(given, root, shards)
          communicator.__send__(:check_one_local_rank, SUBJECT)
          communicator.__send__(:check_rank, root) if root
          raise Error, "hand_over cannot be called within join" if @lineage.join

          given.each { |one| OptimizerState.check(one) }
          other = (given - OptimizerState.find(replica.parameters) - shards.map(&:optimizer)).first or return
          raise ArgumentError, "The #{other.class} given to hand_over has none of this model's parameters"
        end

        # The default is the oldest member, since one that has returned to its old place has missed steps.
        def choose_root(reports)
          asked = common_root(reports)
          whole = reports.each_index.select { |other| reports[other]["whole"] }
          raise_no_source if whole.empty?
          return asked || whole.min_by { |other| reports[other]["joined_at"] } if [nil, *whole].include?(asked)

          raise MismatchError, "Rank #{asked} has not got the job's weights yet, so it cannot be the root of " \
                               "hand_over. Leave out root:, or give one of #{whole}."
        end

        def common_root(reports)
          first, *rest = reports.map { |report| report["root"] }
          other = rest.index { |root| root != first } or return first
          raise MismatchError, "The ranks give hand_over different roots: #{first.inspect} on rank 0, but " \
                               "#{rest[other].inspect} on rank #{other + 1}. All must give the same, newcomers too."
        end

        # The program now knows, so its next DataParallel is a new beginning.
        def raise_no_source
          @lineage.awaits_weights = false
          @replicas.guarded { raise CommunicatorError, NO_SOURCE }
        end

        # Raises in every process unless all can take the root's state. Returns the Optimizers.
        def compare(reports, root, given, shards)
          raise MismatchError, ORDERS_DIFFER unless reports.filter_map { |report| report["number"] }.uniq.one?

          @replicas.guarded { take_number(reports[root]["number"]) }
          @replicas.compare(SUBJECT, MODELS_DIFFER, &:parameters_and_buffers)
          optimizers = Optimizers.new(@replicas, SUBJECT, given, shards).tap(&:compare)
          optimizers.compare_schedulers(root)
          check_same(reports, "overlap", "Give DataParallel.new the same overlap: on every rank")
          check_same(reports, "layout", "Make ShardedOptimizers in the same order, with the same parameters frozen")
          optimizers
        end

        def take_number(number)
          raise MismatchError, ORDERS_DIFFER if @is_newcomer && @lineage.models[number]

          @replicas.number = number
        end

        def check_same(reports, key, cure)
          other = reports.index { |report| report[key] != reports.first[key] } or return
          raise MismatchError, "Ranks 0 and #{other} differ in their #{key}. #{cure}."
        end

        # The program's state on the root, and the names of the parameters that are frozen there.
        def values_of(root, state)
          own = [state, replica.parameters.reject { |_, parameter| parameter.requires_grad? }.keys] if rank == root
          @replicas.gather_values(SUBJECT) { [own] }[root]
        end

        def copy_model(root, frozen, with_buffers)
          replica.parameters.each { |name, one| one.requires_grad = !frozen.include?(name) } if @is_newcomer
          @replicas.deliver(SUBJECT, root, &:parameters)
          @replicas.deliver(SUBJECT, root, keeps_own: !with_buffers && !@is_newcomer, &:buffers)
        end

        # Buckets depend on which parameters are frozen, so all ranks make theirs afresh.
        def finish(buckets)
          buckets&.lay_out
          @is_newcomer = @lineage.awaits_weights = false
          @is_whole = true
        end
      end
      private_constant :HandOver
    end
  end
end
