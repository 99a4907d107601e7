# frozen_string_literal: true

module Ignis
  module Collective
    class DataParallel
      # Averages buckets while +backward+ runs, on a communicator of their own.
      #
      # Each step agrees on the next one's buckets and their order. Every rank starts exactly those, in that order: each
      # once it has the gradients that it got in the last step, and the rest in sync_gradients. So the calls match
      # whatever the ranks' graphs are. A bucket that has changed since its start is stale, and is averaged again.
      class Overlap
        Started = Struct.new(:work, :factor, :version)

        def initialize(lineage, weight)
          @hooks = TorchGem.hooks("overlap: true")
          @lineage = lineage
          @weight = weight
          @watches = {}.compare_by_identity
          @is_paused = false
          @order = []
          forget_step
        end

        # Starts nothing during the block.
        def pause
          was_paused = @is_paused
          @is_paused = true
          yield
        ensure
          @is_paused = was_paused
        end

        # Hooks those parameters of the buckets that require a gradient.
        def watch(buckets)
          known = @watches
          @watches = {}.compare_by_identity
          @bucket_of = {}.compare_by_identity
          buckets.each do |bucket|
            bucket.parameters.each_value do |parameter|
              next unless parameter.requires_grad?

              @bucket_of[parameter] = bucket
              @watches[parameter] = @hooks.watch(parameter, known[parameter]) { accumulated(parameter) }
            end
          end
        end

        # Starts what +backward+ has not.
        def flush
          start(following) while following && current?
        end

        def stale?(bucket)
          started = @started[bucket] or return false
          bucket.touched? || started.factor != factor || started.version != version_of(bucket)
        end

        # The buckets, in the order in which each got its last gradient.
        def completed = @reached.keys.reverse.filter_map { |parameter| @bucket_of[parameter] }.uniq.reverse

        # Waits for every bucket that has been started, and yields it with the factor that makes it the weighted mean.
        # Yields none if they are of no use.
        def each_averaged(mean_weight, wire)
          started = current? ? @started : {}
          correction = @mean_weight / mean_weight if started.any? && mean_weight.positive?
          started.each do |bucket, call|
            call.work.wait
            yield bucket, correction if correction && wire == @wire
          end
        ensure
          @order = []
          @started = {}.compare_by_identity
        end

        # Sets the next step's buckets. All ranks call it, with the same arguments.
        def plan(order, mean_weight, wire)
          @communicator = @lineage.communicator.__send__(:split_companion) unless current?
          awaited = @reached.keys.group_by { |parameter| @bucket_of[parameter] }.transform_values(&:size)
          @expected = @reached
          forget_step
          @awaited = awaited
          @order = order
          @mean_weight = mean_weight.positive? ? mean_weight : 1
          @wire = wire
        end

        private

        def current? = @lineage.communicator.__send__(:companion?, @communicator)

        def forget_step
          @reached = {}.compare_by_identity
          @started = {}.compare_by_identity
        end

        def factor = @weight.call / @mean_weight

        def version_of(bucket) = bucket.gradients.sum { |gradient| gradient ? @hooks.version(gradient) : 0 }

        def accumulated(parameter)
          bucket = @bucket_of[parameter] or return
          bucket.touch if @started.key?(bucket)
          return if @is_paused || @reached.key?(parameter)

          @reached[parameter] = true
          count_down(bucket) if @order.any? && current? && @expected.key?(parameter)
        end

        def count_down(bucket)
          @awaited[bucket] = @awaited.fetch(bucket, 1) - 1
          start(following) while following && @awaited[following]&.zero?
        end

        def following = @order[@started.size]

        def start(bucket)
          work = bucket.start(@communicator, factor, @wire)
          @started[bucket] = Started.new(work, factor, version_of(bucket))
        end
      end
      private_constant :Overlap
    end
  end
end
