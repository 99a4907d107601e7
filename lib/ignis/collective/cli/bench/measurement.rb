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
            @job = job
            @options = options
            @algorithm = algorithm
            @calls = options[:iterations] * options[:aggregated]
            @timer = Timer.new(comm, options)
          end

          def row
            @rotation = rotation
            demand_switch if @algorithm == :multicast
            @floor = floor_buffers if @comm.rank.zero?
            @timer.time(@rotation, @options[:warmup] + workloads.size - 1, 1)
            calls, floors = Array.new(BATCHES) { |batch| [time_batch(batch == BATCHES - 1), time_floor] }.transpose
            describe(across_processes(median(calls)), median(floors), count_wrong).merge(extras)
          ensure
            @rotation&.free
            @floor&.each(&:free)
          end

          private

          def rotation
            call_options = { algorithm: @algorithm, stream: @timer.stream }
            patterns = {}
            Rotation.new(@options[:tensors]) { Workload.new(@comm, @job, @options, call_options, patterns) }
          end

          # A call that fell back would be timed under the wrong name. The first call sets the switch up.
          def demand_switch
            @rotation.call
            @timer.stream&.synchronize
            op = Communicator::REDUCTION_OPS.include?(@job.op) ? @job.op : :sum
            route = @comm.explain(@job.collective, bytes: workload.bytes, dtype: @job.dtype, op:, algorithm: :multicast)
            raise ArgumentError, "multicast cannot be timed, because #{route[:no_multicast]}" if route[:no_multicast]
          end

          def workloads = @rotation.workloads

          # For the sizes, which all have in common.
          def workload = workloads.first

          # A target and a source for each workload.
          def floor_buffers
            pattern = Pattern.input(:uint8, nil, 0, 1, 0)
            Array.new(2 * workloads.size) do
              Buffer.empty(workload.floor_bytes, dtype: :uint8, device: @comm.device).tap { pattern.write(_1) }
            end
          end

          # An in-place sum changes its own input, so the last timed call of all gets fresh input: its result
          # is the one that is checked.
          def time_batch(last)
            @rotation.call
            seconds = last ? @timer.time(@rotation, @calls - 1) + time_fresh_call : @timer.time(@rotation, @calls)
            seconds / @calls
          end

          def time_fresh_call
            @rotation.reset
            @timer.time(@rotation, 1, 1)
          end

          def time_floor
            return 0.0 unless @floor

            Native.time_copies(@floor, workloads.size)
            Native.time_copies(@floor, @calls) / @calls
          end

          def median(seconds) = seconds.sort[seconds.size / 2] * 1e6

          def across_processes(time_us)
            all = @comm.all_gather_object(time_us)
            [all.first, all.sum / all.size, all.min, all.max].fetch(@options[:average])
          end

          def count_wrong
            return if @options[:check].zero?

            own = @options[:check].times.sum do |check|
              time_fresh_call if check.positive?
              @rotation.count_wrong
            end
            @comm.all_gather_object(own).sum
          end

          def extras
            row = @options[:each_call] == 1 ? spread : {}
            row[:reserved] = Collective.memory_usage(@comm.device)[:reserved] if @options[:memory] == 1
            row[:timestamp] = Time.now.strftime("%F %T") if @options[:timestamps] == 1
            row
          end

          # Of iterations that are timed one by one.
          def spread
            calls = @options[:aggregated]
            times = Array.new(@options[:iterations]) { (@timer.time(@rotation, calls) / calls * 1e6).round(2) }
            times = times.drop(@options[:skipped]).sort
            { i_min_us: times.first, i_p99_us: times[(times.size * 0.99).ceil - 1], i_max_us: times.last }
          end

          def describe(time_us, floor_us, wrong)
            algbw = workload.bytes / time_us / 1e3
            { collective: @job.collective, device: @comm.device == :cpu ? "cpu" : "gpu", ranks: @comm.size,
              processes: @comm.world_size, algorithm: @algorithm.is_a?(Plan) ? @options[:algorithm] : @algorithm,
              tensors: workloads.size, size: workload.bytes, count: workload.count, type: @job.dtype,
              redop: @job.op || :none, root: @job.root || -1, time_us: time_us.round(2), algbw: algbw.round(3),
              busbw: (algbw * workload.bus_factor).round(3), wrong:,
              floor_us: floor_us.round(2), floor_ratio: (time_us / [floor_us, 0.001].max).round(3) }
          end
        end
      end
    end
  end
end
