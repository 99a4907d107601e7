# frozen_string_literal: true

module Ignis
  module Collective
    module CLI
      module Bench
        # Makes a Rotation's calls and waits for them, in the way that the flags ask.
        class Timer
          # The values of --blocking. The other, 2, just waits for each call.
          WAIT_FOR_BATCH = 0
          BARRIER_AFTER_CALL = 1
          BARRIER_AFTER_ITERATION = 3

          # What the calls must be given.
          attr_reader :stream

          def initialize(comm, options)
            @comm = comm
            @env = DistributedEnv.new(comm)
            @options = options
            is_queued = options[:graphs].positive? || [WAIT_FOR_BATCH, BARRIER_AFTER_ITERATION].include?(blocking)
            @stream = Stream.new(device: comm.device) if is_queued
            @own_work = Buffer.empty(1024, device: comm.device) if options[:compute]
          end

          # The seconds that so many calls take. A graph of them is replayed +replays+ times, for their mean.
          def time(rotation, calls, replays = @options[:graphs])
            return time_graph(rotation, calls, replays) if @options[:graphs].positive? && calls.positive?
            return timed { issue(rotation, calls) } unless blocking == BARRIER_AFTER_ITERATION

            calls.times.each_slice(@options[:aggregated]).sum(0.0) { |some| timed { issue(rotation, some.size) } }
          end

          private

          def blocking = @options[:blocking]

          def timed
            @stream&.synchronize
            line_up
            start = Clock.now
            yield
            @stream&.synchronize if @options[:cpu_time].zero?
            Clock.now - start
          ensure
            @stream&.synchronize
          end

          def issue(rotation, calls)
            return rotation.repeat(calls) unless @own_work || blocking == BARRIER_AFTER_CALL

            calls.times do
              @own_work&.fill(0)
              rotation.call
              @comm.barrier if blocking == BARRIER_AFTER_CALL
            end
          end

          def time_graph(rotation, calls, replays)
            graph = @stream.capture { rotation.repeat(calls) }
            timed { replays.times { graph.replay } } / replays
          ensure
            graph&.destroy!
          end

          # A process that has slept at the first barrier is awake at the second.
          def line_up
            2.times { @env.all_gather("") } if @comm.world_size > 1
          end
        end
      end
    end
  end
end
