# frozen_string_literal: true

module Ignis
  module Collective
    class Communicator
      # Checks the shape of arguments. The engine checks the tensors themselves.
      module Arguments
        NONE = [].freeze

        private

        def devices_for(gpu_ids, host_ranks)
          unless gpu_ids.nil? ^ host_ranks.nil?
            raise ArgumentError, "Give either gpu_ids: (such as [0, 1]) or host_ranks: (such as 4)"
          end
          return Array.new(check_local_size(host_ranks, "host_ranks"), :cpu).freeze if gpu_ids.nil?
          raise ArgumentError, "gpu_ids cannot be empty" if gpu_ids == NONE

          check_local_size(gpu_ids.size, "The number of gpu_ids") if gpu_ids.is_a?(Array)
          GpuIds.check(gpu_ids)
        end

        def check_local_size(count, what)
          return count if count.is_a?(Integer) && count.between?(1, Native::MAX_RANKS)

          raise ArgumentError, "#{what} must be from 1 to #{Native::MAX_RANKS}, got #{count.inspect}"
        end

        def check_timeout(timeout)
          return timeout if timeout.is_a?(Numeric) && timeout.real? && timeout.positive?

          raise ArgumentError, "timeout must be a positive number of seconds, got #{timeout.inspect}"
        end

        def check_world(rank, world_size, local_size)
          unless [rank, world_size].all?(Integer) && rank.between?(0, world_size - 1)
            raise ArgumentError, "rank must be from 0 to world_size - 1, got rank #{rank.inspect} of " \
                                 "world_size #{world_size.inspect}"
          end
          return if (least = local_size + world_size - 1) <= Native::MAX_RANKS

          raise ArgumentError, "A communicator takes up to #{Native::MAX_RANKS} ranks, but world_size #{world_size} " \
                               "with #{local_size} in this process makes at least #{least}"
        end

        def check_one_local_rank(feature)
          return if size == world_size

          raise ArgumentError, "#{feature} needs a process a rank, as spawn and `ignis-collective run` start them"
        end

        def check_rank(rank)
          return rank if rank.is_a?(Integer) && rank >= 0 && rank < @size

          raise ArgumentError, "Invalid GPU index: #{rank.inspect}. Valid: 0-#{@size - 1}"
        end

        # One entry a local rank, from an Array of them or from the only one.
        def per_rank(tensors)
          return exactly(@local_size, tensors) if Array === tensors # rubocop:disable Style/CaseEquality
          return [tensors] if @local_size == 1

          raise ArgumentError, "Expected #{@local_size} tensors, got 1 that is not in an Array"
        end

        # The tensor of a local root, given alone or among one a local rank.
        def of_root(tensors, root) = Array === tensors ? per_rank(tensors)[local_index(root)] : tensors # rubocop:disable Style/CaseEquality

        # One Array a local rank, from an Array of them or from the only one.
        def lists_per_rank(lists)
          raise ArgumentError, "Expected an Array of Arrays of tensors, got #{lists.class}" unless lists.is_a?(Array)
          return [lists] if bare_list?(lists)

          exactly(@local_size, lists).each do |list|
            raise ArgumentError, "Expected an Array of tensors a rank, got #{list.class}" unless list.is_a?(Array)
          end
        end

        def bare_list?(lists) = @local_size == 1 && lists.none?(Array)

        def exactly(count, tensors)
          raise ArgumentError, "Expected an Array of #{count} tensors, got #{tensors.class}" unless tensors.is_a?(Array)
          raise ArgumentError, "Expected #{count} tensors, got #{tensors.size}" unless tensors.size == count

          tensors
        end

        # Results lose their outer Array if the tensors had none.
        def shaped_like(tensors, results) = tensors.is_a?(Array) ? results : results.first

        # What the block makes of the Buffers that a call has made: now, or once its Work is done.
        def result(outcome, async, channels = FiberRaces::COLLECTIVES, &)
          async ? Work.__send__(:new, outcome, @engine, channels, &) : yield(outcome)
        end

        # For a lone rank, whose result is its input. A broadcast checks and orders the call, and writes nothing.
        def alone(inputs, op, (dtype, algorithm, stream, async), &)
          result(recipient.reduce(:broadcast, inputs, NONE, 0, op, nil, dtype, algorithm, stream, async), async, &)
        end
      end
      private_constant :Arguments
    end
  end
end
