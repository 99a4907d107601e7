# frozen_string_literal: true

module Ignis
  module Collective
    class CommunicatorHealer
      # The processes of a communicator, each known by its first number.
      class Processes
        # The seconds between two looks for a process that is to return.
        PAUSE = 0.02

        def initialize(communicator)
          @communicator = communicator
          @me = communicator.rank
          @members = Array.new(communicator.world_size) { |process| process }
        end

        def all = ranks_by_process.flatten
        def active = ranks_by_process.values_at(*@members).flatten

        def drop(ranks, quorum)
          @ranks_by_process = ranks_by_process
          staying = @members - ranks.map { |rank| process_of(rank) }
          raise HealingError, "No process would be left of the ranks #{active}" if staying.empty?
          return leave(staying) unless staying.include?(@me)

          begin
            become(@communicator.shrink(quorum:))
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

        # The process joins at the end, as any newcomer does. Then all take their first order again.
        def take_back(rank, timeout)
          raise HealingError, "A communicator from split has no address to meet at again" unless @communicator.master

          name = "return of #{process_of(rank)}"
          grown = process_of(rank) == @me ? come_back(name, timeout) : await(name, timeout)
          return false unless grown

          become(grown)
          @members = gather_members
          become(@communicator.split(color: 0, key: @me)) unless @members == @members.sort
          @members.sort!
          true
        end

        private

        # Those of the whole communicator. It may not know them yet when its healer is made.
        def ranks_by_process = @ranks_by_process || @communicator.__send__(:ranks_by_process)
        def process_of(rank) = ranks_by_process.index { |ranks| ranks.include?(rank) }
        def become(other) = @communicator.__send__(:become, other)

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

        # Nil if the others do not come for it.
        def come_back(name, timeout)
          @communicator.__send__(:ask_to_join, @communicator.__send__(:entrances), name:, timeout:)
        rescue TimeoutError
          nil
        end

        # Nil if the process does not come. The first member says when the time is up.
        def await(name, timeout)
          deadline = Clock.now + timeout
          loop do
            grown = @communicator.__send__(:admit, name, Native::MAX_RANKS, timeout)
            return grown unless grown.equal?(@communicator)
            return if @communicator.broadcast_object(Clock.now > deadline)

            sleep PAUSE
          end
        end
      end
    end
  end
end
