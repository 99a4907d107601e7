# frozen_string_literal: true

# Measures every speed target of one process, and prints each beside its limit as a Markdown table.
#
#   ruby bench/targets.rb [--nccl FILE] [--gradients FILE] [--only PATTERN] [--rows FILE]
#
# The files are those of `rake bench`: NCCL's times, and GRADIENTS. docs/performance.md describes them.

require "benchmark"
require "open3"
require_relative "support/judge"

# The targets for ranks in one process.
class Targets < Judge
  LARGE = "-b 256M -e 256M -n 5"
  SWEEP = "-b 1K -e 256M -f 4 -n 50"
  OTHERS = %w[broadcast reduce all_gather reduce_scatter all_to_all gather scatter send_recv].freeze

  def initialize(nccl: nil, gradients: nil, **options)
    super(**options)
    @nccl = nccl && File.readlines(nccl).to_h { |line| JSON.parse(line).values_at("bytes", "us") }
    @gradients = gradients
  end

  def run
    if C.gpu_count.positive?
      direct
      below_floor
      against_nccl if @nccl
      the_rest
    end
    host
  end

  private

  def direct
    [2, 4, 8].each do |ranks|
      sweep = -> { sweep_of(:auto, ranks) }
      near_floor("`:auto`, #{ranks} ranks, 256 MiB", 1.05) { largest(sweep.call) }
      smaller = -> { sweep.call - largest(sweep.call) }
      judge("`:auto`, #{ranks} ranks, 1 KiB to 64 MiB", "%.2f x floor + 2 us", ..1.10, smaller) do |row|
        (row[:time_us] - 2) / row[:floor_us]
      end
    end
  end

  def below_floor
    near_floor("`:auto`, 4 ranks, 1 KiB", 0.75) { both("all_reduce -b 1K -e 1K -n 200 --ranks 4") }
    judge("the same on a stream, host time", "%.2f us", ..3, -> { [queueing] }) { |row| row[:time_us] }
  end

  # Few enough calls at once that the driver's queue never fills.
  def queueing
    C::Communicator.open(gpu_ids: [0] * 4) do |comm|
      tensors = comm.devices.map { |device| C::Buffer.zeros(256, device:) }
      stream = C::Stream.new(device: 0)
      batches = Array.new(31) do
        stream.synchronize
        Benchmark.realtime { 100.times { comm.all_reduce(tensors, stream:) } }
      end
      { type: :float32, size: 1024, time_us: batches.sort[15] * 1e4 }
    end
  end

  def against_nccl
    { auto: 2.5, ring: 1, tree: 1 }.each do |algorithm, factor|
      faster("`:#{algorithm}`, 4 ranks, every size", factor) { sweep_of(algorithm) }
    end
    faster("`:direct` isolated, 4 ranks, 1 KiB", 1) { both("all_reduce -b 1K -e 1K --ranks 4", "streams") }
  end

  def the_rest
    near_floor("`:ring`, 4 ranks, 256 MiB", 2.2) { largest(sweep_of(:ring)) }
    near_floor("`:direct` isolated, 4 ranks, 256 MiB", 1.25) { both("all_reduce #{LARGE} --ranks 4", "streams") }
    OTHERS.each { |name| near_floor("`#{name}`, 4 ranks, 256 MiB", 1.15) { both("#{name} #{LARGE} --ranks 4") } }
    near_floor("all 14 dtypes, 4 ranks, 256 MiB", 1.15) { bench("all_reduce #{LARGE} --ranks 4 -d all --device 0") }
    near_floor("4 bytes off alignment, 256 MiB", 1.25) { both("all_reduce #{LARGE} --ranks 4 --offset 4") }
    gradients = "all_reduce_many --sizes #{@gradients} -n 5 --ranks 4"
    near_floor("GPT-2's gradients, 4 ranks", 1.15) { both(gradients) } if @gradients
    first_result
  end

  def host
    near_floor("host, 4 ranks, 64 MiB", 1.25) { both("all_reduce -b 64M -e 64M -n 10 --ranks 4", nil, "cpu") }
    small = -> { both("all_reduce -b 1K -e 1K -n 20000 --ranks 4", nil, "cpu") }
    judge("host, 4 ranks, 1 KiB", "%.2f us", ..2, small) { |row| row[:time_us] }
  end

  def first_result
    rows = lambda do
      %i[float32 bfloat16 float8_e4m3].map do |type|
        script = File.join(__dir__, "first_result.rb")
        seconds, = Open3.capture2({ "CUDA_CACHE_DISABLE" => "1" }, RbConfig.ruby, script, type.to_s)
        { type:, size: 1024, seconds: Float(seconds) }
      end
    end
    judge("first result, cold JIT cache", "%.2f s", ..1.5, rows) { |row| row[:seconds] }
  end

  def sweep_of(algorithm, ranks = 4) = both("all_reduce #{SWEEP} --ranks #{ranks} --algorithm #{algorithm}")
  def largest(rows) = rows.select { |row| row[:size] == 256 << 20 }

  def faster(name, factor, &rows)
    judge(name, "%.2f x NCCL's speed", factor.., rows) { |row| @nccl.fetch(row[:size]) / row[:time_us] }
  end

  def both(command, isolate = nil, device = "0")
    %w[float32 bfloat16].flat_map do |dtype|
      bench("#{command} -d #{dtype} --device #{device}", "IGNIS_ISOLATE" => isolate)
    end
  end
end

Targets.main("nccl", "gradients")
