# frozen_string_literal: true

module Ignis
  module Collective
    class CommunicatorHealer
      # The processes of a communicator, each known by its first number.
      class Processes
        def initialize(communicator)
          @communicator = communicator
          @me = communicator.rank
          @members = Array.new(communicator.world_size) { |process| process }
          @place = communicator.__send__(:meeting_place)
          @is_spread = false
        end

        def all = ranks_by_process.flatten
        def active = ranks_by_process.values_at(*@members).flatten

        def drop(ranks, quorum)
          @ranks_by_process = ranks_by_process
          staying = @members - ranks.map { |rank| process_of(rank) }
          raise HealingError, "No process would be left of the ranks #{active}" if staying.empty?

          @is_spread = !@communicator.__send__(:single_host?) if active == all
          return leave(staying) unless staying.include?(@me)

          begin
            @communicator.__send__(:become, @communicator.shrink(quorum:))
            @members = gather_members
          rescue PeerLostError
            retry
          end
          true
        end

        # A process that is out takes part only in its own return.
        def returning?(rank)
          return false unless all.include?(rank)

          process_of(rank) == @me ? !@communicator.ready? : @members.include?(@me) && !active.include?(rank)
        end

        # Only the members know who they are, so their first tells the one that returns. Then all start anew.
        def take_back(rank, timeout)
          raise HealingError, "A communicator from split or shrink has no address to meet at again" unless @place.first

          returning = process_of(rank)
          members = @me == returning ? introduce(returning, timeout) : await(returning, timeout)
          return false unless members && (other = meet(members, "rejoin", **@communicator.__send__(:options)))

          @communicator.__send__(:become, other)
          @members = members
          true
        end

        private

        # Those of the whole communicator. It may not know them yet when its healer is made.
        def ranks_by_process = @ranks_by_process || @communicator.__send__(:ranks_by_process)
        def process_of(rank) = ranks_by_process.index { |ranks| ranks.include?(rank) }

        # The first call after a shrink raises the error of a dropped Work. Healing gives up the calls so far anyway.
        def gather_members
          @communicator.all_gather_object(@me)
        rescue MismatchError
          @communicator.all_gather_object(@me)
        end

        def leave(staying)
          @members = staying
          @communicator.abort!
          false
        end

        # The others hear from the first member well within each of the communicator's timeouts.
        def await(returning, timeout)
          introduction = Thread.new { introduce(returning, timeout) } if @communicator.rank.zero?
          introduction&.report_on_exception = false
          pause = [@communicator.timeout / 4.0, 0.5].min
          loop do
            answer = @communicator.broadcast_object(introduction&.join(pause) && [introduction.value])
            break answer.first if answer
          end
        ensure
          introduction.kill.join if introduction&.alive?
        end

        # Whoever is first in the pair listens, and must be on the master's host.
        def introduce(returning, timeout)
          pair = returning.zero? && @is_spread ? %i[returning member] : %i[member returning]
          own = @me == returning ? :returning : :member
          line = meet(pair, "return of #{returning}", own:, host_ranks: 1, timeout:)
          line&.broadcast_object((@members | [returning]).sort, root: pair.index(:member))
        rescue TimeoutError, PeerLostError
          nil
        ensure
          line&.destroy!
        end

        # Nil if some process does not come. The address may be taken for a while, by the return of another.
        def meet(members, purpose, timeout:, own: @me, **options)
          deadline ||= now + timeout
          master, job = @place
          Communicator.new(**options, timeout:, rank: members.index(own), world_size: members.size, master:)
                      .__send__(:for_job, JobIdentity.for_purpose(job, purpose)).initialize!
        rescue TimeoutError, PeerLostError
          nil
        rescue CommunicatorError, TransportError => e
          raise unless e.message.include?("the port is in use by another")

          sleep 0.05
          retry if now < deadline
        end

        def now = Process.clock_gettime(Process::CLOCK_MONOTONIC)
      end
    end
  end
end
