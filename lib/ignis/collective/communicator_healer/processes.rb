# frozen_string_literal: true

module Ignis
  module Collective
    class CommunicatorHealer
      # The processes of a communicator, each known by its first number.
      class Processes
        attr_reader :all

        def initialize(communicator)
          @communicator = communicator
          @each = communicator.devices.size
          @me = communicator.rank
          @members = Array.new(communicator.world_size) { |process| process }
          @all = active
          @place = communicator.__send__(:meeting_place)
        end

        def active = @members.flat_map { |process| Array.new(@each) { |index| (process * @each) + index } }

        # From today's numbers, which errors give, to the first ones.
        def identify(failed)
          ranks = failed.respond_to?(:ranks) ? failed.ranks : failed
          (ranks.is_a?(Array) ? ranks : [ranks]).map { |rank| active[@communicator.__send__(:check_rank, rank)] }.uniq
        end

        def drop(ranks)
          return leave if ranks.any? { |rank| rank / @each == @me }

          begin
            @communicator.__send__(:become, @communicator.shrink)
            @members = @communicator.all_gather_object(@me)
          rescue PeerLostError
            retry
          end
          true
        end

        def returning?(rank)
          all.include?(rank) && (rank / @each == @me ? !@communicator.ready? : !active.include?(rank))
        end

        # Only the members know who they are, so their first tells the one that returns. Then all start anew.
        def take_back(rank, timeout)
          raise HealingError, "A communicator from split or shrink has no address to meet at again" unless @place.first

          returning = rank / @each
          members = introduce(returning, timeout) if @me == returning || @communicator.rank.zero?
          members = @communicator.broadcast_object(members) unless @me == returning
          return false unless members

          @communicator.__send__(:become, meet(members, "rejoin", **@communicator.__send__(:options)))
          @members = members
          true
        end

        private

        def leave
          @members -= [@me]
          @communicator.abort!
          false
        end

        def introduce(returning, timeout)
          pair = returning.zero? ? %i[returning member] : %i[member returning]
          own = @me == returning ? :returning : :member
          line = meet(pair, "return of #{returning}", own:, host_ranks: 1, timeout:)
          line.broadcast_object((@members | [returning]).sort, root: pair.index(:member))
        rescue TimeoutError
          nil
        ensure
          line&.destroy!
        end

        def meet(members, purpose, own: @me, **options)
          master, job = @place
          Communicator.new(**options, rank: members.index(own), world_size: members.size, master:)
                      .__send__(:for_job, "#{job} #{purpose}").initialize!
        end
      end
    end
  end
end
