# frozen_string_literal: true

module Ignis
  module Collective
    # A communicator's processes, and the exchange of binary Strings between them: what {DistributedBuffer}
    # needs. Its ranks are processes, however many local ranks each has.
    class DistributedEnv
      attr_reader :communicator

      def initialize(communicator)
        Communicator.__send__(:check_instance, communicator)
        @communicator = communicator
      end

      def rank = communicator.rank
      def world_size = communicator.world_size

      # The GPUs that this process can use.
      def device_count = Collective.gpu_count

      # This process's GPU, or -1 if its ranks are on the host.
      def local_device = communicator.gpu_ids.first || -1

      # Whether all the processes can share memory.
      def single_host? = communicator.__send__(:single_host?)

      # Returns once every process has arrived with its GPUs idle.
      def barrier = communicator.barrier

      # The root's String. What the other processes pass is ignored.
      def broadcast(string, root: 0, **unknown)
        strings = communicator.__send__(:gather_strings) do
          raise ArgumentError, "unknown keyword: #{unknown.keys.first.inspect}" unless unknown.empty?
          unless root.is_a?(Integer) && root.between?(0, world_size - 1)
            raise ArgumentError, "Invalid root: #{root.inspect}. Valid: 0-#{world_size - 1}"
          end

          ["a broadcast of a String with root #{root}", root == rank ? string : ""]
        end
        strings[root]
      end

      # Every process's String. Their lengths may differ.
      def all_gather(string) = communicator.__send__(:gather_strings) { ["an all_gather of Strings", string] }

      def inspect = "#<#{self.class} rank=#{rank}/#{world_size} local_device=#{local_device}>"
      alias to_s inspect
    end
  end
end
