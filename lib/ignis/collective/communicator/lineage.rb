# frozen_string_literal: true

module Ignis
  module Collective
    class Communicator
      # What lasts while a communicator is healed, shrunk or grown. A Sampler and a DataParallel hold this in place of
      # the communicator, and so follow it.
      class Lineage
        # The latest communicator.
        attr_reader :communicator

        # How often the job's ranks have changed. All its processes have the same count.
        attr_reader :changes

        # The Entrance, unless the first communicator came from +split+.
        attr_accessor :entrance

        # What +changes+ was when this process last joined the running job, if it did.
        attr_reader :joined_at

        # Whether this process has joined a job that has models, and has got none of them yet.
        attr_accessor :awaits_weights

        # The path of the launcher's ExitRecord, if the job is the launcher's.
        attr_accessor :exits

        # The number of the latest DataParallel.
        attr_accessor :last_model

        # The DataParallels, by number.
        attr_reader :models

        # The join that is running.
        attr_accessor :join

        # For each local rank, its place among the local ranks at first. Healing may drop some of them.
        attr_accessor :local_ids

        def initialize(communicator)
          @communicator = communicator
          @local_ids = Array.new(communicator.devices.size, &:itself).freeze
          @changes = 0
          @last_model = 0
          @models = ObjectSpace::WeakMap.new
          @awaits_weights = false
          @join = @entrance = @joined_at = @exits = nil
          @lock = Thread::Mutex.new
        end

        def continue_with(communicator)
          @communicator = communicator
          @changes += 1
          communicator.__send__(:lineage=, self)
          ExitRecord.note_membership(exits, changes) if exits
        end

        # What a process that joins must know of the job's past.
        def briefing = [changes, last_model]

        def join_with(communicator, briefing)
          @changes, @last_model = briefing
          continue_with(communicator)
          @joined_at = changes
        end

        # Runs the block while no other thread runs one, so that two threads' series of calls cannot interleave.
        def exclusively(&) = TrapSafe.synchronize(@lock, "DataParallel", &)
      end
      private_constant :Lineage
    end
  end
end
