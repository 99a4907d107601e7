# frozen_string_literal: true

# Measures every speed target, and prints each beside its limit as a Markdown table.
#
#   ruby bench/targets.rb [--nccl FILE] [--gradients FILE] [--only PATTERN] [--rows FILE]
#
# docs/performance.md describes the files.

require "json"
require "open3"
require "optparse"
require "stringio"
require_relative "../lib/ignis/collective/cli"

# Runs `ignis-collective bench` for each target, and judges its worst row.
class Targets
  C = Ignis::Collective
  LARGE = "-b 256M -e 256M -n 5"
  SWEEP = "-b 1K -e 256M -f 4 -n 50"
  OTHERS = %w[broadcast reduce all_gather reduce_scatter all_to_all gather scatter send_recv].freeze

  def initialize(nccl: nil, gradients: nil, only: "", rows: File::NULL)
    @nccl = nccl && File.readlines(nccl).to_h { |line| JSON.parse(line).values_at("bytes", "us") }
    @gradients = gradients
    @only = Regexp.new(only)
    @log = File.open(rows, "w")
    @measured = {}
  end

  def run
    puts "| case | target | worst measured | at | met |", "|---|---|---|---|---|"
    if C.gpu_count.positive?
      direct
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

  def near_floor(name, limit, &rows) = judge(name, "%.2f x floor", ..limit, rows) { |row| row[:floor_ratio] }

  def faster(name, factor, &rows)
    judge(name, "%.2f x NCCL's speed", factor.., rows) { |row| @nccl.fetch(row[:size]) / row[:time_us] }
  end

  def judge(name, unit, range, rows, &figure)
    return unless name.match?(@only)

    worst = range.end ? rows.call.max_by(&figure) : rows.call.min_by(&figure)
    value = figure.call(worst)
    target = "#{range.end ? "at most" : "at least"} #{format(unit, range.end || range.begin)}"
    where = [worst[:type], "#{worst[:size] >> 10} KiB", worst[:time_us]&.then { |time| "#{time.round(1)} us" }]
    cells = [name, target, format("%.2f", value), where.compact.join(", "), range.cover?(value) ? "yes" : "NO"]
    puts "| #{cells.join(" | ")} |"
    $stdout.flush
  end

  def both(command, isolate = nil, device = "0")
    %w[float32 bfloat16].flat_map { |dtype| bench("#{command} -d #{dtype} --device #{device}", isolate) }
  end

  def bench(command, isolate = nil)
    @measured[[command, isolate]] ||= begin
      ENV["IGNIS_ISOLATE"] = isolate
      out = StringIO.new
      abort "failed: #{command}\n#{out.string}" unless C::CLI.run(["bench", *command.split, "--json"], out:).zero?
      @log.puts "# #{command} #{isolate}", out.string
      out.string.lines.map { |line| JSON.parse(line, symbolize_names: true) }
    ensure
      ENV["IGNIS_ISOLATE"] = nil
    end
  end
end

options = {}
parser = OptionParser.new
%w[nccl gradients only rows].each { |name| parser.on("--#{name} VALUE") }
parser.parse!(into: options)
Targets.new(**options).run
