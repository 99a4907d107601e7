# frozen_string_literal: true

module Ignis
  module Collective
    class DataParallel
      # The ShardedBuckets of one optimizer. From sync_gradients until its +step+ or +zero_grad+ they hold the mean,
      # while the gradients stay the rank's own. Whatever would count on the gradients being the mean is refused.
      class Shards
        UNSYNCED = "Call sync_gradients between backward and the ShardedOptimizer's step or clip_grad_norm"
        WRITTEN = "The gradients have been written since sync_gradients, as by another backward, and the " \
                  "ShardedOptimizer would not see that. Call sync_gradients after the last change."
        RESYNCED = "With a ShardedOptimizer, a second sync_gradients before its step or zero_grad takes the mean " \
                   "afresh, which would undo clip_grad_norm or the earlier weight. Sync once, after the last backward."

        attr_reader :optimizer, :buckets, :shares

        # +wrapped+ is the Torch.rb optimizer within the ShardedOptimizer.
        def initialize(optimizer, wrapped, buckets, replicas, lineage)
          @optimizer = optimizer
          @buckets = buckets
          @shares = Shares.new(self, wrapped, replicas, lineage)
        end

        def parameters = {}.merge(*@buckets.map(&:parameters))

        # The names in each bucket.
        def layout = @buckets.map { |bucket| bucket.parameters.keys }

        # Has every bucket work on the range of that rank. Returns its elements of each parameter, by name.
        def cut(rank, size)
          drop_mean
          {}.merge(*@buckets.map { |bucket| bucket.cut(rank, size) })
        end

        def hold_mean(weights)
          @weights = weights
          @is_clipped = false
          @write_check = WriteCheck.new(gradients)
          seal
        end

        def drop_mean
          @weights = @write_check = nil
          unseal
        end

        # Lets the gradients be read.
        def unseal = @buckets.each { |bucket| bucket.is_sealed = false }

        def synced? = !@weights.nil?
        def note_clipping = @is_clipped = true

        def check_mean
          raise Error, UNSYNCED unless synced?
          raise Error, WRITTEN if @write_check.written?(gradients)
        end

        # A new mean of the gradients must give what an unsharded one would.
        def check_replaceable(weights)
          raise Error, RESYNCED if synced? && (@is_clipped || weights.factors != @weights.factors)
        end

        private

        def seal = @buckets.each { |bucket| bucket.is_sealed = true }
        def gradients = @buckets.flat_map(&:own_gradients)
      end
      private_constant :Shards
    end
  end
end
