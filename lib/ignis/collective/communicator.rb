# frozen_string_literal: true

require_relative "job_identity"
require_relative "launcher_env"
require_relative "communicator/arguments"
require_relative "communicator/groups"
require_relative "communicator/growth"
require_relative "communicator/lineage"
require_relative "communicator/membership"
require_relative "communicator/opening"
require_relative "communicator/refusals"
require_relative "communicator/results"
require_relative "communicator/reductions"
require_relative "communicator/moves"
require_relative "communicator/point_to_point"
require_relative "communicator/turns"
require_relative "communicator/values"

module Ignis
  module Collective
    # A group of ranks, each on a GPU or in host memory, that reduce and move tensors together. They may be in
    # one process, or in several.
    #
    #   Communicator.open(host_ranks: 2) do |comm|
    #     comm.all_reduce(comm.buffers([[1, 2], [3, 4]])).map(&:to_a) # => [[4.0, 6.0], [4.0, 6.0]]
    #   end
    #
    # +tensors+ is always an Array with one tensor a local rank, or a bare tensor if there is only one. Every
    # collective takes +stream:+, +algorithm:+, +dtype:+, which says what plain bytes hold, and +async:+, with which
    # it returns a {Work}. Threads may share a communicator: their calls take turns.
    class Communicator
      extend Opening
      include Arguments
      include Membership
      include Growth
      include Reductions
      include Moves
      include PointToPoint
      include Groups
      include Turns
      include Values

      REDUCTION_OPS = %i[sum prod min max avg].freeze

      # +devices+ has a GPU id or +:cpu+ for each local rank. +size+ counts the ranks of all processes.
      attr_reader :gpu_ids, :devices, :rank, :world_size, :size, :local_ranks, :timeout, :device_manager,
                  :transport_selector

      # Takes +gpu_ids+, one a rank and repeats allowed, or a number of +host_ranks+. +timeout+ is in seconds.
      # With +reproducible+, +:auto+ folds in rank order on any hardware. This is process +rank+ of +world_size+,
      # and process 0 listens for the others at +master+.
      def initialize(gpu_ids: nil, host_ranks: nil, rank: 0, world_size: 1, master: nil, timeout: 300,
                     reproducible: false)
        devices = devices_for(gpu_ids, host_ranks)
        check_timeout(timeout)
        check_world(rank, world_size, devices.size)
        adopt(Native::Engine.new(devices, timeout.to_f, reproducible), devices, timeout, rank, world_size)
        find_master(master) if world_size > 1
        lineage.entrance = Entrance.new(@master || master, @job)
      end

      # Meets the other processes, and sets up the devices and the links between them. May be repeated, also
      # after #destroy! or a failure.
      def initialize!
        channels = @master ? [[rank]] : []
        if FiberRaces.begin_call(@master, channels)
          raise CommunicatorError, "Another fiber has started a communicator at #{@master} during a wait, and the " \
                                   "processes could mix the two up. Make both in one fiber."
        end
        end_companions unless ready?
        place = [rank, world_size, @master, @job, @exits, LauncherEnv.spread?, VERSION]
        FiberRaces.watch(@master, channels) { telling_launcher { @engine.start(place) } }
        number_ranks
        open_devices
      end

      def ready? = @engine.ready?

      # Lets queued calls end, cancels receives that have no message, and leaves the communicator uninitialized. Buffers
      # stay valid. Then it raises the error of an asynchronous call, if nothing else has.
      def destroy!
        @engine.stop
      ensure
        close_door
        end_companions
        transport_selector.destroy!
        device_manager.destroy!
      end

      def device = devices.first

      # A Topology::Matrix of the GPUs.
      def topology = transport_selector.topology.matrix

      def performance_summary = transport_selector.performance_summary

      # One Buffer a local rank, on its device, from one Array of numbers each.
      def buffers(values, dtype: :float32)
        per_rank(values).zip(devices).map { |numbers, device| Buffer.from(numbers, dtype:, device:) }
      end

      # The <tt>[offset, length]</tt> of a rank's share of +count+ elements in #reduce_scatter.
      def shard_range(count, rank) = Native.shard_range(count, size, check_rank(rank))

      # Returns once every rank has arrived and the local GPUs are idle, whatever the stream or algorithm.
      # +timeout+ replaces the communicator's, for this call alone.
      def barrier(timeout: nil, stream: nil, algorithm: :auto, async: false)
        Blockless.refuse(__method__) if block_given?
        refuse_in_group("barrier")
        seconds = timeout.nil? ? @timeout : check_timeout(timeout)
        result(@engine.barrier(seconds.to_f, algorithm, stream, async), async) { nil }
      end

      # How a call would run: its +:algorithm+, its +:transports+ and the cost model's +:predicted_us+.
      # Between nodes, +:ucx+ has its +:version+, +:transports+, +:gpu_direct+, +:gpu_direct_on_streams+, and
      # what is +:encrypted+. +:failed_tests+ says why any links are avoided, and +:no_multicast+ why a call that
      # wants the switch does not get it. +bytes+ is the size of one rank's input.
      def explain(collective, bytes:, dtype: :float32, op: :sum, algorithm: :auto)
        collective = { all_reduce_many: :all_reduce, broadcast!: :broadcast }.fetch(collective, collective)
        chosen, transports, predicted_us, ucx, no_multicast = @engine.explain(collective, bytes, dtype, op, algorithm)
        ucx &&= %i[version transports gpu_direct gpu_direct_on_streams encrypted].zip(ucx).to_h
        ucx[:encrypted] = ucx[:encrypted].to_sym if ucx
        { algorithm: chosen || algorithm, transports:, predicted_us: predicted_us.round(1), ucx: }
          .merge(failed_tests:, no_multicast:).compact
      end

      # The +:calls+ that have succeeded in this process since #initialize!, the +:bytes+ of its tensors in them, and
      # the +:seconds+ that it has spent in them. +:by_call+ has the same for each kind of call.
      def stats
        by_call = @engine.stats.to_h { |name, calls, bytes, seconds| [name, { calls:, bytes:, seconds: }] }
        zeros = { calls: 0, bytes: 0, seconds: 0.0 }
        { **zeros.merge(*by_call.values) { |_, total, more| total + more }, by_call: }
      end

      def reset_stats = @engine.reset_stats

      def to_s
        ranks = gpu_ids.empty? ? "#{devices.size} host ranks" : "#{gpu_ids.size} GPUs"
        "Communicator[#{ranks}, #{ready? ? "ready" : "uninitialized"}]"
      end

      def inspect
        ranks = gpu_ids.empty? ? "host_ranks=#{devices.size}" : "gpu_ids=#{gpu_ids}"
        "#<#{self.class} #{ranks} rank=#{rank}/#{world_size} initialized=#{ready?}>"
      end

      private

      def open_devices
        device_manager.initialize!
        transport_selector.initialize!
        self
      end

      # Why faster links are not used, if some have failed a test.
      def failed_tests = @engine.fallbacks.then { _1 unless _1.empty? }

      # What a tuning file knows these ranks by, and whether +:auto+ has a choice among them.
      def arrangement = @engine.arrangement

      def single_host? = world_size == 1 || local_world_size == world_size

      # Runs the part of a collective that comes before the engine. With other processes, they hear if it raises.
      def guarded(_pairs = nil, _channels = nil) = yield

      # An error's message, as other processes are told it.
      def reason_for(error) = error.message.to_s.encode(Encoding::UTF_8, invalid: :replace, undef: :replace).scrub

      # Every process's String. The block gives the name of the call, and this one's.
      def gather_strings
        refuse_in_group("A call on plain values, or of DataParallel,")
        subject, string = yield
        raise ArgumentError, "Expected a String, got #{string.class}" unless string.is_a?(String)

        @engine.gather(subject, string)
      end
    end
  end
end
