# frozen_string_literal: true

module Ignis
  module Collective
    class CommunicatorHealer
      # The ranks of one process, each known by its GPU, or on the host by its first number.
      class Devices
        attr_reader :all, :active

        def initialize(communicator)
          @communicator = communicator
          @all = @active = communicator.gpu_ids.empty? ? communicator.local_ranks : communicator.gpu_ids
          @lineage = communicator.__send__(:lineage)
          @local_ids = @lineage.local_ids.zip(@all)
        end

        def drop(ids, _quorum) = rebuild(active - ids)
        def returning?(id) = all.include?(id) && !active.include?(id)
        def take_back(id, _timeout) = rebuild(all.select { |known| known == id || active.include?(known) })

        private

        def rebuild(ids)
          raise HealingError, "No device would be left of #{active.uniq}" if ids.empty?

          ranks = @communicator.gpu_ids.empty? ? { host_ranks: ids.size } : { gpu_ids: ids }
          @communicator.__send__(:become, Communicator.open(**@communicator.__send__(:options).merge(ranks)))
          @lineage.local_ids = @local_ids.filter_map { |local_id, id| local_id if ids.include?(id) }.freeze
          @active = ids.freeze
          true
        rescue DeviceError, TopologyError => e
          raise HealingError, "A communicator on #{ids} cannot be made: #{e.message}"
        end
      end
    end
  end
end
