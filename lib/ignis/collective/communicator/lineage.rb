# frozen_string_literal: true

module Ignis
  module Collective
    class Communicator
      # What lasts while a communicator is healed or shrunk. A Sampler and a DataParallel hold this in place of the
      # communicator, and so follow it.
      class Lineage
        # The latest communicator.
        attr_reader :communicator

        # How often the ranks have changed.
        attr_reader :changes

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
          @join = nil
          @lock = Thread::Mutex.new
        end

        def continue_with(communicator)
          @communicator = communicator
          @changes += 1
          communicator.__send__(:lineage=, self)
        end

        # Runs the block while no other thread runs one, so that two threads' series of calls cannot interleave.
        def exclusively(&) = TrapSafe.synchronize(@lock, "DataParallel", &)
      end
      private_constant :Lineage
    end
  end
end
