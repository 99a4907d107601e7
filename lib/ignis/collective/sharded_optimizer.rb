# frozen_string_literal: true

module Ignis
  module Collective
    # Splits an optimizer's state and its work among the ranks, as ZeRO does. sync_gradients then gives each rank only
    # its share of the mean, and #step gives all the new parameters.
    #
    #   optimizer = ShardedOptimizer.new(parallel) { |parameters| Torch::Optim::AdamW.new(parameters, lr: 1e-4) }
    class ShardedOptimizer
      # Those whose step on a range of a parameter is that range of their step on the whole.
      ELEMENTWISE = %w[Adadelta Adagrad Adam Adamax AdamW ASGD RMSprop Rprop SGD].map { "Torch::Optim::#{_1}" }.freeze
      private_constant :ELEMENTWISE

      # The block gets the model's parameters, and returns a Torch.rb optimizer of any of them, in any groups. If the
      # other ranks are in DataParallel#hand_over, this rank gets its share with that call.
      def initialize(parallel, &factory)
        raise ArgumentError, "Expected a DataParallel, got #{parallel.class}" unless parallel.is_a?(DataParallel)

        @parallel = parallel
        @replicas = parallel.__send__(:replicas)
        @replicas.as_one_call do
          identity = nil
          is_late = Replicas::RollCall.late?(@replicas.communicator) { identity = build(factory).identity }
          compare(identity) unless is_late
          @shards = buckets.shard(self, @optimizer, named.slice(*(named.keys & identity["groups"].flatten)))
          shares.hold unless is_late
        end
      end

      # The wrapped optimizer's. Their +:params+ are this rank's ranges of the parameters.
      def param_groups = @optimizer.param_groups

      def zero_grad
        @shards.drop_mean
        @shards.buckets.each(&:zero_gradients)
        self
      end

      # Steps this rank's share, and gives it to the others. Raises MismatchError if their settings differ.
      def step
        @replicas.as_one_call do
          check_ready
          agree_on_options
          shares.step do
            @optimizer.step
            @shards.buckets.select(&:trained?).each { |bucket| bucket.share_parameters(@replicas.communicator) }
          end
          @shards.drop_mean
        end
        self
      end

      # The bytes of the optimizer's state on this rank.
      def state_bytes
        tensors = @optimizer.instance_variable_get(:@state).values.flat_map(&:values).grep(::Torch::Tensor)
        tensors.sum { |tensor| tensor.numel * tensor.element_size }
      end

      def inspect = "#<#{self.class} #{@optimizer.class} rank=#{@parallel.communicator.rank}>"
      alias to_s inspect

      private

      def buckets = @parallel.__send__(:buckets)
      def shares = @shards.shares
      def named = @replicas.local.first.parameters_as_defined

      # For a Checkpoint, which may overwrite the state. A share from before a resharding would then be out of date.
      def parts
        buckets.check(@shards)
        shares.keep_only
        shares.parts
      end

      def compare(identity)
        identities = @replicas.gather_values("ShardedOptimizer.new") do
          @parallel.__send__(:check_whole)
          [identity]
        end
        raise MismatchError, "The ranks' optimizers differ in their class or groups" unless identities.uniq.one?
      end

      def build(factory)
        raise ArgumentError, "ShardedOptimizer.new needs a block that makes the optimizer" unless factory

        @replicas.communicator.__send__(:check_one_local_rank, "ShardedOptimizer")
        @optimizer = factory.call(named.values)
        unless ELEMENTWISE.include?(@optimizer.class.name)
          raise ArgumentError, "Only Torch.rb's elementwise optimizers can be sharded, got #{@optimizer.class}"
        end

        OptimizerState.new(@optimizer, named).tap { |state| check_distinct(state.identity["groups"].flatten) }
      end

      def check_distinct(names)
        name, = names.tally.find { |_, count| count > 1 }
        raise ArgumentError, "The optimizer has #{name} twice, as model.parameters has one that is tied" if name

        pair = neighbours_in_memory.find { |both, gap| gap.negative? && both.intersect?(names) }&.first or return
        raise ArgumentError, "#{pair.join(" and ")} share memory, which sharding would part. Tie them as one Parameter."
      end

      # The names of each two tensors that follow each other, with the bytes between them.
      def neighbours_in_memory
        tensors = @replicas.local.first.parameters_and_buffers.reject { |_, one| one.numel.zero? }
        tensors.sort_by { |_, one| one._data_ptr }.each_cons(2).map do |(name, one), (next_name, following)|
          [[name, next_name], following._data_ptr - one._data_ptr - (one.numel * one.element_size)]
        end
      end

      def check_ready
        buckets.check(@shards)
        @shards.check_mean
        _, groups, pieces = shares.parts
        return if param_groups.sum { |group| group[:params].size } == pieces.size && param_groups.size == groups.size

        raise Error, "Groups or parameters have been added to the ShardedOptimizer or taken out. Make a new one."
      end

      # Each rank would otherwise step its share at its own rate, and no check of the parameters could tell.
      def agree_on_options
        options = OptimizerState.options_of(@optimizer)
        return if @replicas.announce("step", buckets.shards.index { |shards| shards.equal?(@shards) }, options)

        all = @replicas.gather_values("step") { [options] }
        other = all.index { |theirs| theirs.to_s != all.first.to_s } or return
        raise MismatchError, "The optimizer's settings are #{all.first} on rank 0, but #{all[other]} on rank #{other}"
      end

      # For a rank that has run out of batches in a join.
      def follow(options)
        OptimizerState.set_options(@optimizer, options)
        step
      end
    end
  end
end
