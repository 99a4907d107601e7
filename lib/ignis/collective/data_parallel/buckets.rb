# frozen_string_literal: true

module Ignis
  module Collective
    class DataParallel
      # Averages a process's gradients in buckets, as overlap and ShardedOptimizer need.
      class Buckets
        REPLACED = "Parameters of the ShardedOptimizer have been replaced or moved, as by model.to. Make a new one."

        attr_reader :shards

        def initialize(replicas, lineage, overlap)
          @replicas = replicas
          @lineage = lineage
          @overlap = overlap
          @shards = []
          @scratch = {}
          lay_out
        end

        # Makes ShardedBuckets of the +named+ parameters. An earlier optimizer of any of them is of no more use.
        def shard(optimizer, wrapped, named)
          drain
          @shards.reject! { |old| old.parameters.keys.intersect?(named.keys) }
          buckets = Bucket.partition(named).map { |part| ShardedBucket.new(part) }
          @shards << Shards.new(optimizer, wrapped, buckets, @replicas, @lineage)
          lay_out
          @shards.last
        end

        # Ends the calls that overlap has planned, and drops all means. Every rank must do so.
        def drain
          @shards.each(&:drop_mean)
          @overlap&.flush
          @overlap&.each_averaged(0, nil) { nil }
        end

        def check(shards)
          raise Error, "A newer ShardedOptimizer has taken over this one's parameters" unless owns?(shards)
          raise Error, REPLACED unless shards.buckets.all?(&:intact?)

          shards.shares.follow_ranks
        end

        # Starts the rest of the early calls, and returns three words for a Report: the layout's digest, the stale
        # buckets, and the order in which buckets became whole. It must come before anything reads a gradient.
        def report
          @shards.each(&:unseal)
          @overlap&.flush
          stale = @all.select { |bucket| @overlap&.stale?(bucket) }
          @shards.each { |shards| check(shards) }
          lay_out unless @changes == replica.tap(&:parameters).changes
          [@digest, numbers(stale), numbers(@overlap&.completed || [])]
        end

        def sharded?(name) = @sharded.key?(name)

        # +names+ are those of the parameters that have a gradient on some rank. It yields the parameters by name that
        # are neither sharded nor averaged yet, if there are any.
        def average(reports, names, weights, wire)
          check_replaceable(weights)
          wanted = @all.select { |bucket| bucket.parameters.each_key.any? { |name| names.include?(name) } }
          left = wanted - finish_early(wanted - listed(reports, :stale), names, weights, wire)
          sharded, plain = left.partition { |bucket| bucket.is_a?(ShardedBucket) }
          sharded.each { |bucket| scatter(bucket, names, weights, wire) }
          yield({}.merge(*plain.map(&:parameters))) if plain.any?
          @shards.each { |shards| shards.hold_mean(weights) }
          @overlap&.watch(@all)
          @overlap&.plan((listed(reports, :completed) & wanted) | wanted, weights.mean, wire)
        end

        # This rank's parts of the mean: those that it alone has, and those that all have.
        def means = @all.partition { |bucket| bucket.is_a?(ShardedBucket) }.map { |buckets| buckets.flat_map(&:means) }

        # Puts the parameters that are not sharded in new buckets.
        def lay_out
          named = replica.parameters_as_defined
          sharded = @shards.flat_map(&:buckets)
          @sharded = {}.merge(*sharded.map(&:parameters))
          raise Error, REPLACED unless @sharded.all? { |name, parameter| named[name].equal?(parameter) }

          @all = sharded + Bucket.partition(named.except(*@sharded.keys)).map { |part| Bucket.new(part) }
          @digest = Native.checksum([@all.map { |bucket| bucket.parameters.keys }.inspect]).to_s(36)
          @changes = replica.changes
          @overlap&.watch(@all)
        end

        private

        def replica = @replicas.local.first
        def owns?(shards) = @shards.any? { |own| own.equal?(shards) }
        def numbers(buckets) = buckets.filter_map { |bucket| @all.index(bucket) }.join(" ")
        def listed(reports, field) = reports.flat_map { |report| report[field].split }.uniq.map { @all[_1.to_i] }

        # A rank that follows the others in a join does not hear of their +zero_grad+.
        def check_replaceable(weights)
          @shards.each { |shards| shards.check_replaceable(weights) } unless @lineage.join&.finished?
        end

        def scatter(bucket, names, weights, wire)
          communicator = @replicas.communicator
          bucket.start(communicator, weights.factor(communicator.rank), wire, @scratch)
          bucket.finish(1, names)
        end

        # Returns those of the +usable+ buckets that overlap has averaged.
        def finish_early(usable, names, weights, wire)
          finished = []
          @overlap&.each_averaged(weights.mean, wire) do |bucket, correction|
            next unless usable.include?(bucket) && bucket.correctable?(correction)

            finished << bucket.tap { bucket.finish(correction, names) }
          end
          finished
        end
      end
      private_constant :Buckets
    end
  end
end
