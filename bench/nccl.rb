# frozen_string_literal: true

# Holds libnccl.so.2 against NVIDIA's tests, PyTorch and NVIDIA's own library, with four processes on the first GPU.
#
#   ruby bench/nccl.rb [--tests FOLDER] [--nvidia LIBRARY] [PART ...]
#
# FOLDER has nccl-tests, built with MPI. docs/nccl.md describes the parts.

require "json"
require "open3"
require "optparse"
require_relative "../lib/ignis/collective/cli"
require_relative "support/mps"

# Each public method is a part, which prints its figures and aborts if a result is wrong.
class NcclTrial
  PARTS = %w[values graphs speed training steps failures].freeze
  TESTS = %w[all_reduce all_gather reduce_scatter broadcast reduce alltoall gather scatter sendrecv].freeze
  RANKS = 4
  COMMAND = File.expand_path("../exe/ignis-collective", __dir__)
  # NVIDIA's library is told to take several ranks a GPU, and gets as many blocks as ours.
  VARIABLES = { "NCCL_SOCKET_IFNAME" => "lo", "NCCL_TESTS_DEVICE" => "0", "IGNIS_TIMEOUT" => "40",
                "NCCL_MULTI_RANK_GPU_ENABLE" => "1", "NCCL_MAX_CTAS" => "32", "NCCL_NVLS_ENABLE" => "0",
                "NCCL_IB_DISABLE" => "1", "NCCL_RAS_ENABLE" => "0" }.freeze
  MPIRUN = %W[mpirun -np #{RANKS} --bind-to none --mca pml ob1 --mca btl self,vader --mca oob_tcp_if_include lo].freeze
  # Checking a long tensor takes a quarter of a second, so few of those sizes are checked.
  CHECKED_SIZES = [%w[-b 8 -e 4M -f 2], %w[-b 16M -e 256M -f 16]].freeze
  TIMED = %w[-b 8 -e 256M -f 2 -n 50 -w 5 -c 0].freeze
  # A line of nccl-tests. Each list has the figure out of place, and then in place.
  Row = Struct.new(:bytes, :times, :wrong)

  def initialize(tests: nil, nvidia: nil)
    @tests = tests
    @ours = Ignis::Collective::CLI::NcclLibrary.path
    @nvidia = nvidia
  end

  def values = check_values
  def graphs = check_values("-G", "2")

  def speed
    puts "| test | NVIDIA's time over ours | at worst | 1 KiB | 1 MiB | 256 MiB |", "#{"|---" * 6}|"
    Mps.serving(RANKS) do
      TESTS.each do |test|
        ours, theirs = [@ours, nvidia].map { rows_of(test, _1, *TIMED) }
        puts "| #{[test, *ratios(ours, theirs), *times(ours, theirs)].join(" | ")} |"
      end
    end
  end

  def training
    { "without MPS" => pytorch("follow"), "under MPS" => Mps.serving(RANKS) { pytorch("follow") } }.each do |how, lines|
      differences = lines.first
      puts "#{how}, the largest difference from one process's loss: #{differences}"
      abort "That is more than 1e-4." unless differences.values_at("ddp", "fsdp2").all? { _1 < 1e-4 }
    end
  end

  def steps
    ours, theirs = Mps.serving(RANKS) { [@ours, nvidia].map { pytorch("time", _1).first } }
    puts "a DDP step under MPS: #{ours} on ours, #{theirs} on NVIDIA's"
  end

  def failures
    { "disagree" => [RANKS, /asked for all_reduce/], "kill" => [RANKS - 1, /Lost rank 1/] }.each do |how, (count, text)|
      raised = pytorch(how, fails: true).select { _1["message"].match?(text) }
      abort "#{how}: #{raised.size} ranks have raised our message, not #{count}" unless raised.size == count
      puts "#{how}: all raise within #{raised.map { _1["seconds"] }.max.round(3)} s:", raised.first["message"]
    end
  end

  private

  def nvidia = @nvidia || abort("This part needs --nvidia.")

  def check_values(*options)
    Mps.serving(RANKS) do
      TESTS.each do |test|
        rows = CHECKED_SIZES.flat_map { |sizes| rows_of(test, @ours, *sizes, *%w[-d all -o all -n 1 -w 0], *options) }
        wrong = rows.count { |row| row.wrong.any? { !%w[0 N/A].include?(_1) } }
        puts "#{test} #{options.join(" ")}: #{rows.size} rows, #{wrong} with a wrong value"
        abort if wrong.positive? || rows.empty?
      end
    end
  end

  # Those that move nothing are left out.
  def rows_of(test, library, *options)
    program = File.join(@tests || abort("This part needs --tests."), "#{test}_perf")
    lines = output_of(*MPIRUN, "-x", "LD_PRELOAD=#{library}", program, "-g", "1", *options)
    rows = lines.grep(/\A\s*[1-9]\d*\s+\d+\s/).map(&:split)
    rows.map { |cells| Row.new(cells[0].to_i, cells.values_at(5, 9).map(&:to_f), cells.values_at(8, 12)) }
  end

  # The geometric mean over all sizes, in and out of place, and the least.
  def ratios(ours, theirs)
    all = ours.zip(theirs).flat_map { |own, other| own.times.zip(other.times).map { |a, b| [b / a, own.bytes] } }
    least, bytes = all.min
    [format("%.2f", Math.exp(all.sum { Math.log(_1.first) } / all.size)), "#{format("%.2f", least)} at #{bytes} B"]
  end

  def times(*libraries)
    [10, 20, 28].map { |power| libraries.map { |rows| rows.find { _1.bytes >= 1 << power }.times.first }.join(", ") }
  end

  # What the ranks of bench/nccl_training.py report.
  def pytorch(mode, library = @ours, fails: false)
    preload = library == @ours ? %w[--nccl --no-ruby] : ["--no-ruby", "env", "LD_PRELOAD=#{library}"]
    lines = output_of(RbConfig.ruby, COMMAND, "run", "-n", RANKS.to_s, "--keep-going", *preload, "python3",
                      "#{__dir__}/nccl_training.py", mode, fails:)
    lines.grep(/\A\{/).map { JSON.parse(_1) }
  end

  def output_of(*command, fails: false)
    out, err, status = Open3.capture3(VARIABLES, *command)
    abort "#{command.join(" ")}: #{status}\n#{out.lines.last(20).join}#{err}" if status.success? == fails
    out.lines
  end
end

$stdout.sync = true
options = {}
OptionParser.new { |parser| %w[tests nvidia].each { parser.on("--#{_1} VALUE") } }.parse!(into: options)
abort "The parts are #{NcclTrial::PARTS.join(", ")}." if (ARGV - NcclTrial::PARTS).any?
trial = NcclTrial.new(**options)
(ARGV.empty? ? NcclTrial::PARTS : ARGV).each { |part| trial.public_send(part) }
