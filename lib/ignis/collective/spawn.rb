# frozen_string_literal: true

require_relative "spawn/child"
require_relative "spawn/outcome"

module Ignis
  module Collective
    # Runs a block in a forked process a rank.
    class Spawn
      # How long a communicator's error waits for the failure that has caused it.
      CAUSE_SECONDS = 1
      # How long a child has to end after TERM.
      EXIT_SECONDS = 3
      POLL_SECONDS = 0.005
      CUDA_HAS_STARTED = "spawn cannot be used once this process has started CUDA, which does not survive a fork. " \
                         "Call it before anything counts or uses a GPU, or use `ignis-collective run`."

      # +options+ are those of Communicator.from_env.
      def initialize(count, options)
        unless count.is_a?(Integer) && count.between?(1, Native::MAX_RANKS)
          raise ArgumentError, "spawn takes from 1 to #{Native::MAX_RANKS} ranks, got #{count.inspect}"
        end

        @count = count
        @options = options
        @children = []
      end

      def run(&block)
        raise DeviceError, CUDA_HAS_STARTED if Native.cuda_started?

        start(block)
        await_end_or_failure
        failure = failures.min_by { |outcome| [outcome.consequence? ? 1 : 0, outcome.time] }
        raise failure.error if failure

        @children.map { |child| child.outcome.value }
      ensure
        Thread.handle_interrupt(Object => :never) { stop }
      end

      private

      def start(block)
        name = Random.urandom(12).unpack1("H*")
        Child.flush_files
        Native.pause_openmp
        @count.times do |rank|
          Thread.handle_interrupt(Object => :never) do
            @children << Child.new(rank, variables(rank, name), @options, block)
          end
        end
      end

      def variables(rank, name)
        { "RANK" => rank, "LOCAL_RANK" => rank, "WORLD_SIZE" => @count, "LOCAL_WORLD_SIZE" => @count,
          "IGNIS_MASTER" => "@#{name}", "IGNIS_JOB" => name, "OMP_NUM_THREADS" => LauncherEnv.math_threads(@count) }
          .transform_values(&:to_s).merge(%w[IGNIS_EXITS IGNIS_JOIN IGNIS_MASTERS IGNIS_MAX_RANKS].to_h { [_1, nil] })
      end

      def failures = @children.filter_map(&:outcome).select(&:failed?)

      def await_end_or_failure
        wait(Float::INFINITY) { failures.any? }
        wait(CAUSE_SECONDS) { !failures.all?(&:consequence?) }
      end

      # Until every child has ended, or the block returns true.
      def wait(seconds)
        deadline = Clock.now + seconds
        sleep POLL_SECONDS until @children.all?(&:outcome) || yield || Clock.now > deadline
      end

      def stop
        @children.each { |child| child.signal("TERM") }
        wait(EXIT_SECONDS) { false }
        @children.each { |child| child.signal("KILL") }
        wait(Float::INFINITY) { false }
      end
    end
    private_constant :Spawn
  end
end
