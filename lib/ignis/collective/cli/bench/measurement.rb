# frozen_string_literal: true

module Ignis
  module Collective
    module CLI
      module Bench
        # Times one case: the median of several batches, each followed by a batch of the copy floor so that
        # both see the machine in the same state.
        class Measurement
          BATCHES = 7

          def initialize(comm, job, options, algorithm = options.algorithm)
            @comm = comm
            @env = DistributedEnv.new(comm)
            @job = job
            @options = options
            @algorithm = algorithm
            @calls = options[:iterations] * options[:aggregated]
            @stream = Stream.new(device: comm.device) if options[:blocking].zero?
            @own_work = Buffer.empty(1024, device: comm.device) if options[:compute]
          end

          def row
            @workload = Workload.new(@comm, @job, @options, { algorithm: @algorithm, stream: @stream })
            @floor = floor_buffers if @comm.rank.zero?
            @workload.reset
            time(@options[:warmup])
            calls, floors = Array.new(BATCHES) { |batch| [time_batch(batch == BATCHES - 1), time_floor] }.transpose
            describe(median(calls), median(floors))
          ensure
            @workload&.free
            @floor&.each(&:free)
          end

          private

          def floor_buffers
            Array.new(2) do
              Buffer.empty(@workload.floor_bytes, dtype: :uint8, device: @comm.device).tap do |buffer|
                Pattern.input(:uint8, nil, 0, 1, 0).write(buffer)
              end
            end
          end

          # An in-place sum changes its own input, so the last timed call of all gets fresh input: its result
          # is the one that is checked.
          def time_batch(last)
            @workload.call
            seconds = last ? time(@calls - 1).tap { @workload.reset } + time(1) : time(@calls)
            seconds / @calls
          end

          def time(calls)
            @stream&.synchronize
            line_up
            start = Process.clock_gettime(Process::CLOCK_MONOTONIC)
            @own_work ? calls.times { @workload.call if @own_work.fill(0) } : @workload.repeat(calls)
            @stream&.synchronize
            Process.clock_gettime(Process::CLOCK_MONOTONIC) - start
          end

          # A process that has slept at the first barrier is awake at the second.
          def line_up
            2.times { @env.all_gather("") } if @comm.world_size > 1
          end

          def time_floor
            return 0.0 unless @floor

            Native.time_copies(*@floor, 1)
            Native.time_copies(*@floor, @calls) / @calls
          end

          def median(seconds) = seconds.sort[seconds.size / 2] * 1e6

          def describe(time_us, floor_us)
            wrong = @env.all_gather(@workload.count_wrong.to_s).sum(&:to_i) unless @options[:check].zero?
            algbw = @workload.bytes / time_us / 1e3
            { collective: @job.collective, device: @comm.device == :cpu ? "cpu" : "gpu", ranks: @comm.size,
              processes: @comm.world_size, algorithm: @algorithm.is_a?(Plan) ? @options[:algorithm] : @algorithm,
              size: @workload.bytes, count: @workload.count, type: @job.dtype,
              redop: @job.op || :none, root: @job.root || -1, time_us: time_us.round(2), algbw: algbw.round(3),
              busbw: (algbw * @workload.bus_factor).round(3), wrong:,
              floor_us: floor_us.round(2), floor_ratio: (time_us / [floor_us, 0.001].max).round(3) }
          end
        end
      end
    end
  end
end
