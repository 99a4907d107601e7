# frozen_string_literal: true

module Ignis
  module Collective
    class Communicator
      # Tells the other processes of a call that ends before it reaches the engine. They would wait for it, or
      # take this process's next call for it. Each method is wrapped, since a wrong keyword raises before its
      # body starts. Only a communicator of several processes has this module.
      module Refusals
        RACES = {
          waiting: "has made a call while another of its fibers was waiting in one, so their order could differ " \
                   "between the processes. Before the fibers start, give each a communicator by split.",
          overtaken: "has made a call in a fiber that another of its fibers overtook during a wait. The processes " \
                     "may have paired different calls since that wait, so discard their results. Before the " \
                     "fibers start, give each a communicator by split, and use it in no other."
        }.freeze

        %i[all_reduce all_reduce_async all_reduce_many reduce reduce_scatter broadcast broadcast! all_gather all_to_all
           gather scatter barrier split waiting grow all_reduce_value broadcast_object all_gather_object].each do |name|
          module_eval <<~RUBY, __FILE__, __LINE__ + 1
            def #{name}(...) = guarded { super } # def reduce(...) = guarded { super }
          RUBY
        end

        def exchange(*, **options)
          sends, recvs = options.values_at(:to, :from).map { |ranks| local_ranks.zip([ranks].flatten) }
          guarded([sends, recvs.map(&:reverse)]) { super }
        end

        # No other process waits for a receive, and its message stays pending.
        %i[recv recv_tensor].each do |name|
          define_method(name) do |*arguments, **options, &block|
            pair = [options[:src_rank], options[:dst_rank] || local_ranks.first]
            guarded([[], []], [[pair]]) { super(*arguments, **options, &block) }
          end
        end

        def send_recv(*, **options) = guarded([[options.values_at(:src_rank, :dst_rank)]] * 2) { super }

        private

        def send_tensor(*, **options)
          guarded([[[options[:src_rank] || local_ranks.first, options[:dest_rank]]], []]) { super }
        end

        def gather_strings = guarded { super }

        # +pairs+ are the ranks between which the call is to send and to receive, unless it is a collective.
        # A call that cannot take its turn is left for another thread to make, so the others are told nothing.
        def guarded(pairs = nil, channels = pairs || FiberRaces::COLLECTIVES, &call)
          return guard_in_group(&call) if open_group

          Fiber.scheduler ? guard_among_fibers(pairs, channels, call) : guard(pairs, &call)
        end

        # A process in which the first fiber has not had to wait makes this call, so it cannot just be left out.
        def guard_among_fibers(pairs, channels, call)
          if (race = RACES[FiberRaces.begin_call(@engine, channels)])
            @engine.give_up_because(race)
            raise CommunicatorError, "This process #{race} Call shrink or initialize! to go on."
          end
          FiberRaces.watch(@engine, channels) { guard(pairs, &call) }
        end

        # The call is not made yet. If the program rescued its error, the group would lack it here alone.
        def guard_in_group
          result = yield
          is_collected = true
          result
        rescue StandardError, ScriptError => e
          @engine.give_up_because("has refused a call in a group: #{reason_for(e)}")
          raise
        ensure
          @engine.give_up unless is_collected
        end

        def guard(pairs)
          out_of_turn = @engine.begin_call
          raise CommunicatorError, out_of_turn if out_of_turn

          result = yield
          is_paired = true
          result
        rescue StandardError, ScriptError => e
          is_paired = out_of_turn || settle(e, pairs)
          raise
        ensure
          @engine.give_up unless is_paired
        end

        # Returns whether the call has failed for the other processes too. If it has succeeded for them, as when another
        # thread raises just as it ends, this one might repeat it, and so the communicator must fail.
        def settle(error, pairs)
          case @engine.call_outcome
          when :unsent then refuse(error, pairs)
          when :succeeded then error.is_a?(MismatchError) # Every process finds that in the same results.
          when :failed then true
          else false
          end
        end

        # If only some of the ranks are valid, telling those alone would leave the others a message ahead or behind.
        def refuse(error, pairs)
          valid = pairs&.map { |list| list.select { |pair| ranks?(pair) } }
          return false if valid != pairs && valid.any?(&:any?)

          @engine.refuse(reason_for(error), valid)
          true
        end

        def ranks?(pair) = pair.all? { |rank| rank.is_a?(Integer) && rank.between?(0, size - 1) }
      end
      private_constant :Refusals
    end
  end
end
