# frozen_string_literal: true

require_relative "../exit_record"
# Not left to the start, which may find no file descriptor with which to load it.
require_relative "../cli/run/complaint" if ENV.key?("IGNIS_EXITS")

module Ignis
  module Collective
    class Communicator
      # Which processes a communicator has, and how that changes.
      module Membership
        INT64 = (-(2**63)...(2**63))

        # A new communicator of the processes that give the same +color+, in the order of +key+ and then of
        # their ranks. Every process calls it, and its local ranks stay together. Returns nil for no +color+.
        def split(color:, key: 0)
          refuse_in_group("split")
          unless [color.nil? ? 0 : color, key].all? { |number| number.is_a?(Integer) && INT64.cover?(number) }
            raise ArgumentError, "color must be a 64-bit Integer or nil, and key an Integer; got #{[color, key]}"
          end

          @engine.split(color, key)&.then { |part| sibling(*part) }
        end

        # Ends this communicator, and returns a new one of the processes that are left, renumbered in order.
        # Each of them calls it. If the others may be alive, as behind a broken link, only a majority may shrink, or the
        # half with the first rank. <tt>quorum: false</tt> lets any do so.
        def shrink(quorum: true)
          end_companions
          sibling(*@engine.shrink(quorum)).tap { |rest| lineage.continue_with(rest) }
        end

        # Ends this communicator's calls and leaves its group, at once. Any thread may call it, and so may a
        # trap handler. The other processes raise PeerLostError.
        def abort!
          close_door
          @companions.each_value(&:abort!)
          @engine.abort
        end

        private

        attr_reader :ranks_by_process
        attr_writer :lineage

        def lineage = @lineage ||= Lineage.new(self)

        # Another communicator of the same processes, which ends with this one unless it has been dropped.
        def split_companion = split(color: 0).tap { |companion| @companions[companion] = companion }
        def companion?(other) = @companions.key?(other)

        # Their calls may be waiting for ones that no other process will make.
        def end_companions
          ending = @companions.values
          @companions = ObjectSpace::WeakMap.new
          ending.each do |companion|
            companion.abort!
            companion.destroy!
          rescue Error
            next
          end
        end

        # Has the next collective raise MismatchError if another rank claims something else on that topic, or the same
        # and no +share+ of its own. A claim that +replaces+ takes the place of the rank's earlier ones on the topic.
        def claim(rank, share, topic, text, replaces) = @engine.claim(rank, share, topic, text, replaces)

        def sibling(engine, rank, world_size)
          Communicator.allocate.__send__(:adopt, engine, devices, timeout, rank, world_size).__send__(:open_devices)
        end

        # The keywords for another communicator with these local ranks.
        def options
          ranks = gpu_ids.empty? ? { host_ranks: devices.size } : { gpu_ids: }
          { **ranks, timeout:, reproducible: @engine.reproducible? }
        end

        # Takes over from another, which is not to be used again. What has failed here cannot fail the change.
        def become(other)
          old = @engine
          end_companions
          adopt(other.instance_variable_get(:@engine), other.devices, timeout, other.rank, other.world_size)
          lineage.continue_with(self)
          open_devices
          old.stop
        rescue CommunicatorError, DeviceError
          nil
        end

        def adopt(engine, devices, timeout, rank, world_size)
          @engine = engine
          @companions = ObjectSpace::WeakMap.new
          @probe_lock = Thread::Mutex.new
          @devices = devices
          @gpu_ids = devices.grep(Integer).freeze
          @timeout = timeout
          @device_manager = DeviceManager.new(device_ids: @gpu_ids)
          @transport_selector = TransportSelector.new(@gpu_ids)
          take_place(rank, world_size)
        end

        def take_place(rank, world_size)
          @rank = rank
          @world_size = world_size
          @local_size = devices.size
          number_ranks
          @master = @job = @exits = nil
          world_size > 1 ? extend(Native::FastPath, Refusals) : self
        end

        # Until the processes have met, each takes the others to have as many ranks as it has.
        def number_ranks
          counts = @engine.rank_counts || ([@local_size] * world_size)
          @size = counts.sum
          all = Array.new(@size, &:itself)
          @ranks_by_process = counts.map { |count| all.shift(count).freeze }.freeze
          @local_ranks = @ranks_by_process[rank]
        end

        def find_master(master)
          @job = JobIdentity.of_process(rank, world_size)
          @master = Entrance.address(master, "world_size #{world_size}")
        end

        # Only a communicator whose ranks are the launcher's can make sense of the launcher's record of exits.
        def watch_launcher = tap { @exits = lineage.exits = ENV.fetch("IGNIS_EXITS", nil) }

        # Records whose fault it is if the start in the block fails, for ranks that come after this one has exited.
        def telling_launcher
          lost = [rank]
          ExitRecord.note_beginning(@exits, rank) if @exits
          yield
          lost = []
        rescue PeerLostError, TimeoutError => e
          lost = e.ranks if e.ranks.any?
          raise
        ensure
          ExitRecord.note_end(@exits, rank, lost) if @exits
        end

        def local?(rank) = @local_ranks.include?(rank)
        def local_index(rank) = rank - @local_ranks.first
        def process_of(rank) = @ranks_by_process.index { |ranks| ranks.include?(rank) }
      end
      private_constant :Membership
    end
  end
end
