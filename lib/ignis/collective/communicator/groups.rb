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
          return yield if open_group

          calls = CallList.new
          value = whole { collecting(calls, &block) }
          guarded(calls.pairs) { @engine.run_group(calls.to_a, calls.stream) }
          value
        end

        private

        # What takes a call on tensors: the caller's group, or else the engine.
        def recipient = open_group || @engine

        def open_group = (@open_groups[group_owner] unless @open_groups.empty?)

        # A trap handler runs in the main thread's fiber, but knows nothing of its group.
        def group_owner = [Fiber.current, TrapSafe.in_handler?]

        def refuse_in_group(call, advice = "Make it before or after.")
          raise ArgumentError, "#{call} cannot be in a group, where no result is ready yet. #{advice}" if open_group
        end

        def collecting(calls)
          owner = group_owner
          uninterrupted { @engine.open_groups = @open_groups.merge!(owner => calls).size }
          yield
        ensure
          uninterrupted { @engine.open_groups = @open_groups.size if @open_groups.delete(owner) }
        end

        def uninterrupted(&) = Thread.handle_interrupt(Object => :never, &)

        # If the block does not reach its end, nobody can tell which calls the other processes wait for.
        def whole
          is_left_early = true
          yield.tap { is_left_early = false }
        rescue Exception # rubocop:disable Lint/RescueException
          is_left_early = false
          @engine.give_up
          raise
        ensure
          abandon_group if is_left_early
        end

        def abandon_group
          @engine.give_up
          return if Thread.current.status == "aborting"

          raise CommunicatorError, "A group's block was left by break, return or throw, so none of its calls were made"
        end
      end
      private_constant :Groups
    end
  end
end
