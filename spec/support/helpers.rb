# frozen_string_literal: true

require "open3"
require_relative "environment"

# What every spec can call.
module Helpers
  include Environment

  # Where ranks live. The shared examples run in each.
  Mode = Struct.new(:name, :gpus, :isolate, :per_host, :gpu_direct) do
    def metadata = { mode: self, gpus: gpus.nonzero?, hosts: (true if per_host) }.compact
    def env = { "SPEC_GPUS" => gpus.to_s, "IGNIS_ISOLATE" => isolate, "SPEC_PER_HOST" => per_host&.to_s, **ucx }
    def ranks(count) = gpus.zero? ? { host_ranks: count } : { gpu_ids: Array.new(count) { |rank| rank * gpus / count } }

    # Calls on streams take TCP only if UCX's own variable allows that.
    def ucx
      return { "IGNIS_GPU_DIRECT" => "off" } unless gpu_direct

      { "IGNIS_UCX" => gpus > 1 ? StandIn.adapter : ENV.fetch("SPEC_CUDA_UCX"), "IGNIS_GPU_DIRECT" => gpu_direct, "IGNIS_ENCRYPT" => "off",
        "UCX_MEMTYPE_COPY_ENABLE" => ("y" if gpu_direct == "streams") }
    end

    # What this machine lacks for the mode, besides GPUs.
    def missing
      return unless gpu_direct
      return ("needs the stand-in's adapter" unless StandIn.active?) if gpus > 1
      return "needs a UCX with CUDA support, in SPEC_CUDA_UCX" unless ENV.key?("SPEC_CUDA_UCX")

      "needs MPS" if gpu_direct == "streams" && !Crew::UNDER_MPS
    end
  end

  MODES = [
    Mode.new("host ranks", 0, nil),
    Mode.new("host ranks with every link proxied", 0, "contexts"),
    Mode.new("one GPU", 1, nil),
    Mode.new("one GPU isolated by streams", 1, "streams"),
    Mode.new("one GPU isolated by contexts", 1, "contexts"),
    Mode.new("two GPUs", 2, nil)
  ].freeze
  # Here the processes stand in for hosts, so many on each.
  HOST_MODES = [
    Mode.new("a host each", 0, nil, 1),
    Mode.new("two processes a host", 0, nil, 2),
    Mode.new("one GPU staged for two processes a host", 1, nil, 2),
    Mode.new("one GPU given to UCX by two processes a host", 1, nil, 2, "on")
  ].freeze
  SERVED_MODES = [
    Mode.new("four GPUs served for two processes a host", 4, nil, 2, "streams"),
    Mode.new("one GPU served for two processes a host", 1, nil, 2, "streams")
  ].freeze
  # How users train. The specs between processes have up to four.
  A_GPU_EACH = Mode.new("a GPU each", 4, nil)
  PROCESS_MODES = [*MODES, *HOST_MODES, SERVED_MODES.first, A_GPU_EACH].freeze
  GPU_MODES = MODES.select { |mode| mode.gpus.positive? }.freeze
  # Where kernels of different processes may wait for each other, so that calls go through slots.
  SLOT_MODES = [MODES[3], A_GPU_EACH, *(MODES.values_at(2, 4) if ENV.key?("CUDA_MPS_PIPE_DIRECTORY") || ENV.key?("STAND_IN_MPS"))].freeze
  PLANS = %i[ring tree double_binary_tree].freeze
  ALGORITHMS = [:direct, *PLANS].freeze

  # An object with just these methods, as other libraries' tensors are.
  def duck(**answers)
    Object.new.tap { |object| answers.each { |name, answer| object.define_singleton_method(name) { answer } } }
  end

  attr_reader :mode

  # An initialized communicator in the example's mode, destroyed after the example.
  def communicator(ranks, env: {}, **options)
    with_env("IGNIS_ISOLATE" => mode.isolate, **env) do
      C::Communicator.open(**mode.ranks(ranks), timeout: 30, **options).tap { |comm| (@communicators ||= []) << comm }
    end
  end

  # Processes in the example's mode, killed after the example.
  def crew_of(count, env: {}, **options, &more)
    Crew.new(count, env: mode.env.merge(env), **options, &more).tap { |crew| (@crews ||= []) << crew }
  end

  # +hosts+ has the host that each process stands in for.
  def crew_on(hosts, **options) = crew_of(hosts.size, **options) { { "IGNIS_HOST_ID" => "host #{hosts[_1]}" } }

  # The same, kept for the next example since a GPU takes long to start. Each example gets a new communicator.
  def standing_crew(count)
    crew = Helpers.standing[[count, mode]] ||= Crew.new(count, env: mode.env)
    crew.tap { crew.run("@comm&.destroy!; @comm = nil") }
  end

  def self.standing = @standing ||= {}
  def self.dismiss = standing.each_value(&:close).clear

  def close_communicators
    @communicators&.each(&:destroy!)
    @crews&.each(&:close)
  end

  # The stand-in steps the 1,024 threads of a long plan's blocks one by one, however small its tiles are.
  def largest_for_plans(count) = StandIn.active? && mode.gpus.positive? ? [count, 250_000].min : count

  # Matches what a process of a Crew has raised.
  def have_raised(name, message = //, **attributes) = have_attributes(name:, message:, **attributes)

  # Returns once the block is true.
  def eventually(within: 60) = Timeout.timeout(within) { sleep 0.01 until yield }

  def values(tensors) = tensors.map { |tensor| tensor.is_a?(Array) ? values(tensor) : tensor.to_a }

  # Small whole numbers that differ by rank and by position.
  def numbers(rank, count) = Array.new(count) { |index| ((index * 7) + (rank * 13) + (index / 11)) % 101 }
  def rows(ranks, count) = Array.new(ranks) { |rank| numbers(rank, count) }
  def sum_of(rows) = rows.transpose.map(&:sum)

  def ruby(*arguments, env: {}, **options)
    Open3.capture3(env, RbConfig.ruby, "-I", File.join(ROOT, "lib"), *arguments, **options)
  end

  # The output of a script in a process of its own.
  def script_output(source, env: {})
    out, err, status = ruby("-e", source, env:)
    raise "the script failed (#{status}): #{err}" unless status.success?

    out
  end

  # What the block returns or raises in a forked child, as text.
  def in_child
    reader, writer = IO.pipe
    pid = fork do
      writer.print yield.inspect
    rescue StandardError => e
      writer.print "#{e.class}: #{e.message}"
    ensure
      exit!
    end
    writer.close
    reader.read.tap { Process.wait(pid) }
  end

  def compact_heap
    GC.verify_compaction_references(toward: :empty, (RUBY_VERSION < "3.2" ? :double_heap : :expand_heap) => true)
  end

  def with_gc_stress
    GC.stress = true
    yield
  ensure
    GC.stress = false
  end
end
