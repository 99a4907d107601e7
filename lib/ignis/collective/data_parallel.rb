# frozen_string_literal: true

require_relative "data_parallel/averaging"
require_relative "data_parallel/bucket"
require_relative "data_parallel/buckets"
require_relative "data_parallel/catch_up"
require_relative "data_parallel/clipping"
require_relative "data_parallel/compressor"
require_relative "data_parallel/hand_over"
require_relative "data_parallel/join"
require_relative "data_parallel/optimizers"
require_relative "data_parallel/overlap"
require_relative "data_parallel/resharding"
require_relative "data_parallel/sharded_bucket"
require_relative "data_parallel/shards"
require_relative "data_parallel/shares"
require_relative "data_parallel/weight"
require_relative "data_parallel/weights"
require_relative "data_parallel/write_check"

module Ignis
  module Collective
    # Trains a Torch.rb model on several ranks, each with its own share of the data.
    #
    #   parallel = DataParallel.new(model, Communicator.from_env)
    #   loss.backward
    #   parallel.sync_gradients
    #   optimizer.step
    #
    # Every process must make the same calls. It follows its communicator through +heal!+, +shrink+ and +grow+.
    class DataParallel
      attr_reader :model, :compress

      # The Weight of the latest DataParallel that has each module.
      @weights = ObjectSpace::WeakMap.new

      class << self
        private

        attr_reader :weights

        # For a layer whose +backward+ depends on it.
        def weight_of(layer) = weights[layer]&.use_in_backward || 1
      end

      # Gives every rank the parameters and buffers of rank +root+. Raises MismatchError if the models differ in more
      # than their values. With several local ranks, +model+ is an Array of one each. With +overlap+, gradients are
      # averaged during +backward+. The other keywords are defaults for #sync_gradients. If the other ranks are in
      # #hand_over, the values come with that call instead.
      def initialize(model, communicator, overlap: false, compress: nil, root: 0, sync_buffers: true, check: true)
        Communicator.__send__(:check_instance, communicator)
        @model = model
        @compress = compress
        @sync_buffers = sync_buffers
        @check = check
        @weight = Weight.new
        @lineage = communicator.__send__(:lineage)
        @replicas = Replicas.new(communicator)
        @averaging = Averaging.new(@replicas)
        @replicas.as_one_call { start(root, overlap) }
      end

      def communicator = @replicas.communicator

      def weight = @weight.value

      # How much this rank's gradients count in the mean from now on, such as the rows of its batch. With several local
      # ranks it may be an Array of one each. With +overlap+ or SyncBatchNorm, set it before +backward+.
      def weight=(weight)
        communicator.__send__(:per_rank, weight) if weight.is_a?(Array)
        @weight.value = weight
        claim_layers
      end

      # Replaces every gradient by its mean over all ranks. One that is nil on some ranks counts as zero there, and one
      # that is nil on all stays nil. With <tt>compress: :bfloat16</tt>, float32 gradients pass between processes in
      # that dtype. With +sync_buffers+, every rank gets the root's buffers. With +check+, it raises MismatchError
      # within 100 calls if the ranks' parameters differ by more than rounding.
      def sync_gradients(compress: @compress, sync_buffers: @sync_buffers, check: @check)
        when_whole do
          @weight.check_unchanged
          @replicas.announce("sync_gradients", check_compress(compress))
          sync_buffers = check = false if @lineage.join&.uneven?
          @averaging.run(local_weights, compress, sync_buffers, check)
        end
        self
      end

      # Scales the averaged gradients down, if need be, so that their Euclidean norm is at most +limit+. Returns the
      # norm that they had.
      def clip_grad_norm(limit)
        @replicas.as_one_call { Clipping.new(@replicas, limit).run(@averaging.buckets) }
      end

      # Runs the block, in which +backward+ only accumulates. That makes a difference only with +overlap+.
      def no_sync(&block)
        raise ArgumentError, "no_sync needs a block" unless block

        @overlap ? @overlap.pause(&block) : block.call
      end

      # Runs a training loop in which the ranks may take different numbers of steps. Afterwards all have the same model,
      # and the same state in its optimizers and their schedulers. +optimizer+ names those, if the model has others.
      def join(optimizer: nil, &block)
        raise ArgumentError, "join needs a block with the training loop" unless block
        return block.call if @lineage.join

        communicator.__send__(:check_one_local_rank, "join")
        Join.run(@lineage, [optimizer].flatten.compact.each { |one| OptimizerState.check(one) }, &block)
      end

      # Gives every rank the root's model, optimizers and schedulers, and returns its +state+, which is any JSON value.
      # All call it between two steps: the members after +grow+, and a newcomer once it has made those objects. A
      # ShardedOptimizer is cut anew. +root+ defaults to the first of the oldest members, and +optimizer+ is as in
      # #join.
      def hand_over(optimizer: nil, state: nil, root: nil)
        @replicas.as_one_call do
          state = @hand_over.run([optimizer].flatten.compact, state, root, @averaging.buckets, @sync_buffers)
          @weight.forget_use
          @lineage.models[@replicas.number] = self
          state
        end
      end

      # Gives every rank the root's buffers, such as BatchNorm's statistics.
      def sync_buffers
        when_whole { @replicas.broadcast("sync_buffers", @replicas.root, &:buffers) }
        self
      end

      # Gives every rank the root's parameters and buffers again, as after one rank has loaded them.
      def sync_parameters(root: @replicas.root)
        when_whole { @replicas.broadcast("sync_parameters", root, &:parameters_and_buffers) }
        self
      end

      def inspect = "#<#{self.class} rank=#{communicator.rank}/#{communicator.world_size} compress=#{compress.inspect}>"
      alias to_s inspect

      private

      attr_reader :replicas

      def start(root, overlap)
        is_late = Replicas::RollCall.late?(communicator) { prepare(root, overlap) }
        @hand_over = HandOver.new(@replicas, @lineage, is_late, !@overlap.nil?)
        unless is_late
          number = @replicas.agree_on_number("DataParallel.new#{" with overlap: true" if overlap}")
          @hand_over.check_common_start
          @replicas.broadcast("DataParallel.new", root, &:parameters_and_buffers)
          @lineage.models[number] = self
        end
        @replicas.local.each { |replica| Bucket.release(replica.parameters.values) }
        claim_layers
        buckets if overlap
      end

      def prepare(root, overlap)
        check_compress(compress)
        communicator.__send__(:check_one_local_rank, "overlap: true") if overlap
        @overlap = (Overlap.new(@lineage, -> { local_weights.first }) if overlap)
        @replicas.take(model, root)
      end

      # Runs the block as one call, which a rank refuses while it waits for #hand_over.
      def when_whole
        @replicas.as_one_call do
          check_whole
          yield
        end
      end

      def check_whole = @hand_over.check_whole

      def claim_layers = @replicas.local.first.norms.each { |layer| DataParallel.__send__(:weights)[layer] = @weight }

      def buckets = @averaging.buckets ||= Buckets.new(@replicas, @lineage, @overlap)

      def check_compress(compress)
        return compress if [nil, false, :bfloat16].include?(compress)

        raise ArgumentError, "Invalid compress: #{compress.inspect}. Valid: :bfloat16 or nil"
      end

      def local_weights = @lineage.join&.finished? ? [0r] : @weight.of_ranks(communicator.devices.size)

      # Makes a call that the other ranks have announced in a join.
      def follow(name, *arguments)
        case [name, *arguments]
        in ["sync_gradients", compress] then sync_gradients(compress: (compress.to_sym if compress))
        in ["clip_grad_norm", limit] then clip_grad_norm(limit)
        in ["step", index, options] then buckets.shards[index].optimizer.__send__(:follow, options)
        end
      end

      # Ends a join in which +root+ was among the last to train.
      def catch_up(root, optimizers, has_followed)
        catch_up = CatchUp.new(@replicas, optimizers, @averaging.buckets&.shards || [])
        @replicas.as_one_call { catch_up.run(root, has_followed, @sync_buffers) }
      end
    end
  end
end
