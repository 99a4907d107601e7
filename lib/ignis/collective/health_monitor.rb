# frozen_string_literal: true

require_relative "health_monitor/reading"

module Ignis
  module Collective
    # Reads the GPUs' condition from NVML, and calls back when that changes.
    #
    #   monitor = HealthMonitor.new([0, 1]).on_failure { |gpu| warn "GPU #{gpu} has failed" }.start!
    class HealthMonitor
      HEARTBEAT_INTERVAL = 5.0
      # The share of memory that should stay free.
      MEMORY_THRESHOLD = 0.05
      TEMP_WARNING = 80
      # The original gem's limit. Here each card's own threshold decides.
      TEMP_CRITICAL = 90
      # A GPU has failed once this many readings in a row are critical.
      FAILURE_THRESHOLD = 3
      STATUS_HEALTHY = :healthy
      STATUS_WARNING = :warning
      STATUS_CRITICAL = :critical
      STATUS_FAILED = :failed

      attr_reader :device_ids, :interval

      # The default is every GPU. +interval+ is in seconds.
      def initialize(ids = nil, device_ids: ids, interval: HEARTBEAT_INTERVAL)
        unless interval.is_a?(Numeric) && interval.real? && interval.positive? && interval <= 1e9
          raise ArgumentError, "interval must be a positive number of seconds, got #{interval.inspect}"
        end

        @device_ids = GpuIds.check(device_ids || GpuIds.all)
        @interval = interval
        @readings = {}.freeze
        @callbacks = []
        @lock = Thread::Mutex.new
        @wake_up = Thread::ConditionVariable.new
        @thread = nil
      end

      # The block gets the GPU, its status before, and its new Reading. A GPU starts out healthy.
      def on_change(&block)
        raise ArgumentError, "A callback needs a block" unless block

        tap { @callbacks += [block] }
      end

      # The block gets a GPU that has failed.
      def on_failure(&block) = on_change(&only(block) { |_, now| now == STATUS_FAILED })

      # The block gets a GPU that had failed, and is not even critical any more.
      def on_recovery(&block) = on_change(&only(block) { |before, _| before == STATUS_FAILED })

      # Reads every GPU now, and calls back. Returns each one's Reading. Raises TopologyError without NVML.
      def check!
        before, after = locked do
          [@readings, @readings = device_ids.uniq.to_h { |id| [id, Reading.__send__(:take, id, @readings[id])] }.freeze]
        end
        after.each { |id, reading| announce(id, before[id]&.status || STATUS_HEALTHY, reading) }
      end

      # Checks now, and then from a thread of its own, in which the callbacks run too.
      def start!
        check! unless running?
        locked { @thread = Thread.new { patrol } unless running? }
        self
      end

      # No check begins after this.
      def stop!
        thread = locked { @thread.tap { @thread = nil }.tap { @wake_up.broadcast } }
        thread.join if thread && thread != Thread.current
        self
      end

      def running? = @thread&.alive? || false

      # The last Reading of each GPU. The first is taken if need be.
      def readings = @readings.empty? ? check! : @readings

      def status(gpu)
        readings.fetch(gpu) { raise ArgumentError, "GPU #{gpu.inspect} is not one of #{device_ids}" }.status
      end

      # Those that are critical or have failed.
      def unhealthy_devices = readings.reject { |_, reading| reading.usable? }.keys

      def inspect = "#<#{self.class} #{device_ids.uniq.to_h { [_1, @readings[_1]&.status] }} running=#{running?}>"
      alias to_s inspect

      private

      def locked(&) = TrapSafe.synchronize(@lock, "HealthMonitor", &)
      def only(block) = block && proc { |gpu, before, reading| block.call(gpu) if yield before, reading.status }

      def patrol
        wanted = -> { @thread == Thread.current }
        check! while @lock.synchronize { wanted.call && @wake_up.wait(@lock, interval).then { wanted.call } }
      end

      # One callback's error must end neither the others nor the monitor.
      def announce(gpu, before, reading)
        return if reading.status == before

        @callbacks.each do |callback|
          callback.call(gpu, before, reading)
        rescue StandardError => e
          warn "ignis-collective: a HealthMonitor callback has raised: #{e.full_message(highlight: false)}"
        end
      end
    end
  end
end
