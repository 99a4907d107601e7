# frozen_string_literal: true

require_relative "communicator_healer/devices"
require_relative "communicator_healer/processes"

module Ignis
  module Collective
    # Rebuilds a communicator in place without what has failed, and takes that back later. In one process, that is GPUs
    # by their ids, or host ranks by their first numbers. With several, it is ranks by their first numbers, each
    # with its process.
    class CommunicatorHealer
      private_constant :Devices, :Processes

      attr_reader :communicator

      def initialize(communicator)
        Communicator.__send__(:check_instance, communicator)
        @communicator = communicator
        @roster = (communicator.world_size > 1 ? Processes : Devices).new(communicator)
        @history = []
        @before = []
        @after = []
        @graphs = {}.compare_by_identity
        @lock = Thread::Mutex.new
      end

      def active_devices = @roster.active
      def failed_devices = (@roster.all - active_devices).uniq
      def degraded? = failed_devices.any?

      # The ranks that are left.
      def world_size = active_devices.size

      # A Hash for each change: its +:action+, +:devices+, +:status+, +:time+ and +:seconds+.
      def heal_history = @history.dup
      def heal_count = @history.count { |entry| entry.values_at(:action, :status) == %i[heal success] }

      # Goes on without +failed+: an Array, or an error that has +ranks+. Processes that are gone need not be named.
      # Every process calls it. Returns false in one that is named, which leaves. Raises HealingError if nothing would
      # be left. +quorum+ is as for Communicator#shrink.
      def heal!(failed = [], quorum: true)
        ids = identify(failed)
        return true if ids.empty? && communicator.world_size == 1 && communicator.ready?

        @before.each { |callback| callback.call(ids) }
        begin
          is_member = change(:heal, ids) { @roster.drop(ids, quorum) }
        ensure
          @after.each { |callback| callback.call(ids, is_member.nil? ? :failed : :success) }
        end
      end

      # Takes one of #failed_devices back. Returns false if it is not among them, or does not come within +timeout+.
      # With several processes all call it, and so does the one that returns.
      def recover!(id, timeout: communicator.timeout / 2.0)
        unless timeout.is_a?(Numeric) && timeout.real? && timeout.positive?
          raise ArgumentError, "timeout: must be a positive number of seconds, got #{timeout.inspect}"
        end

        @roster.returning?(id) && change(:recover, [id]) { @roster.take_back(id, timeout) }
      end

      # The block gets the ids that are about to be dropped.
      def on_pre_heal(&block) = tap { @before += [needed(block)] }

      # The block gets those ids, and +:success+ or +:failed+.
      def on_post_heal(&block) = tap { @after += [needed(block)] }

      # The graph is invalidated or destroyed at the next change, since its calls were for other ranks.
      def register_cuda_graph(graph)
        unless graph.respond_to?(:invalidate!) || graph.respond_to?(:destroy!)
          raise ArgumentError, "Expected a graph with invalidate! or destroy!, got #{graph.class}"
        end

        @graphs[graph] = true
        nil
      end

      def unregister_cuda_graph(graph) = @graphs.delete(graph).then { nil }

      def health_summary
        { active_devices:, failed_devices:, world_size:, degraded: degraded?, heal_count:, ready: communicator.ready? }
      end

      def to_s = "CommunicatorHealer[#{world_size}/#{@roster.all.size} ranks, #{degraded? ? "degraded" : "healthy"}]"
      def inspect = "#<#{self.class} active=#{active_devices} failed=#{failed_devices}>"

      private

      # An error has the ranks' present numbers.
      def identify(failed)
        return active_devices.values_at(*failed.ranks).compact.uniq if failed.respond_to?(:ranks)
        raise ArgumentError, "A #{failed.class} names no ranks. Give heal! a list." if failed.is_a?(Exception)

        ids = failed.is_a?(Array) ? failed : [failed]
        unknown = ids - @roster.all
        raise ArgumentError, "#{unknown.first.inspect} is not one of #{@roster.all.uniq}" unless unknown.empty?

        ids & active_devices
      end

      def needed(block) = block || raise(ArgumentError, "A callback needs a block")

      def change(action, devices, &)
        entry = { action:, devices:, status: :failed, time: Time.now }
        TrapSafe.synchronize(@lock, "CommunicatorHealer", &).tap do |is_member|
          next unless is_member || action == :heal

          entry[:status] = :success
          @graphs.each_key { |graph| graph.respond_to?(:invalidate!) ? graph.invalidate! : graph.destroy! }.clear
        end
      ensure
        @history << entry.merge(seconds: Time.now - entry[:time]).freeze
      end
    end
  end
end
