# frozen_string_literal: true

require_relative "call_list"

module Ignis
  module Collective
    class Communicator
      # Calls that are made together.
      module Groups
        # Collects the block's calls, and makes them all when it ends: the collectives with one agreement, and the sends
        # and receives in whatever order lets them finish. No result is ready before that. Returns the block's value.
        #
        #   comm.group do
        #     comm.recv(left_halo, src_rank: left)
        #     comm.send(right_edge, dest_rank: right)
        #     comm.all_reduce(residual)
        #   end
        def group(&block)
          raise ArgumentError, "group needs a block with its calls" unless block

          outer = open_group
          outer ? @engine.collect_group(outer, &block) : make_group(CallList.new, block)
        end

        private

        # An interrupt between the block's end and the calls must not drop them, and leave the communicator ready.
        def make_group(calls, block)
          is_guarded = false
          value = @engine.collect_group(calls, &block)
          guarded(calls.pairs, calls.channels) do
            is_guarded = true
            @engine.run_group(calls.to_a, calls.stream)
          end
          value
        ensure
          @engine.give_up unless is_guarded
        end

        # What takes a call on tensors: the caller's group, or else the engine.
        def recipient = open_group || @engine

        def open_group = @engine.open_group

        def refuse_in_group(call, advice = "Make it before or after.")
          raise ArgumentError, "#{call} cannot be in a group, where no result is ready yet. #{advice}" if open_group
        end
      end
      private_constant :Groups
    end
  end
end
