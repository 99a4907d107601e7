# frozen_string_literal: true

# Measures every speed target, with each peer timed just before the cases that are held against it.
# `rake bench` runs this, and docs/performance.md describes the variables.

require "fileutils"
require "rbconfig"
require "tmpdir"
require_relative "support/mps"

# The peers' programs, and the scripts that take their times.
class Suite
  SMALL = (3..10).map { |power| 1 << power }.freeze
  LARGE = 64 << 20
  PARTS = %w[targets plans processes calls gpu_calls hosts training].freeze

  def initialize(folder)
    @folder = folder
    @peers = ENV.fetch("PEERS", nil)
    @gradients = ENV.fetch("GRADIENTS", nil)
  end

  # Returns whether every part could run.
  def run(parts)
    unknown = parts - PARTS
    abort "The parts are #{PARTS.join(", ")}; got #{unknown.join(", ")}" if unknown.any?
    (parts.empty? ? PARTS : parts).map do |part|
      puts "", "## #{part}", ""
      options = __send__(part).compact.flat_map { |name, value| ["--#{name}", value] }
      system(RbConfig.ruby, "#{__dir__}/#{part}.rb", *options, "--rows", File.join(@folder, "#{part}.rows"))
    end.all?
  end

  private

  def targets
    library = ENV.fetch("NCCL", nil)
    nccl = library && times("nccl", ["nccl-peer", library, 4, *(0..9).map { 1024 << (2 * _1) }])
    { nccl:, gradients: @gradients }
  end

  def plans = {}

  def processes
    { peers: times("processes", ["mpi-peer", "shm", 4, *SMALL, 1 << 20, LARGE], torch("gloo", "cuda", LARGE)),
      crowded: times("crowded", torch("gloo", "cpu", 1024, ranks: 8), prefix: %w[taskset -c 0,1]) }
  end

  def calls
    libraries = ["openmpi", *ENV.fetch("INTEL_MPI", nil)]
    { peers: times("calls", *libraries.map { |library| ["mpi-calls-peer", library, 4] }) }
  end

  def gpu_calls
    library = ENV.fetch("NCCL", nil)
    runs = [[4], *([[4, gradient_bytes]] if @gradients)].map { ["nccl-calls-peer", library, *_1] }
    peers = library && Mps.serving(4) { times("gpu_calls", *runs) }
    { gradients: @gradients, peers: }
  end

  def hosts
    { peers: times("hosts", ["mpi-peer", "tcp", 4, 1024, 1 << 20, LARGE], torch("gloo", "cpu", 1 << 20, LARGE),
                   torch("gloo", "cuda", LARGE), torch("nccl", "cuda", LARGE)) }
  end

  def training
    peers = @gradients && times("training", *%w[cpu cuda].map { torch("gloo", _1, gradient_bytes) })
    { gradients: @gradients, peers: }
  end

  def gradient_bytes = 4 * File.foreach(@gradients).grep_v(/\A#/).sum { |line| line[/\d+(?=\s*\z)/].to_i }

  def torch(backend, device, *sizes, ranks: 4) = ["torch-peer", backend, device, ranks, *sizes]

  # A file of the JSON lines that the commands print. Nil without peers.
  def times(name, *commands, prefix: [])
    return unless @peers

    lines = commands.flat_map do |program, *arguments|
      printed = IO.popen([*prefix, File.join(@peers, program), *arguments.map(&:to_s)], err: File::NULL, &:readlines)
      printed.grep(/\A\{/).tap { |own| warn "No times from #{program} #{arguments.join(" ")}" if own.empty? }
    end
    File.join(@folder, "#{name}.jsonl").tap { |path| File.write(path, lines.join) } if lines.any?
  end
end

$stdout.sync = true
kept = ENV.fetch("ROWS", nil)&.tap { |folder| FileUtils.mkdir_p(folder) }
exit(kept ? Suite.new(kept).run(ARGV) : Dir.mktmpdir { |folder| Suite.new(folder).run(ARGV) })
