# frozen_string_literal: true

# Times whole training steps of GPT-2 small with AdamW, and saving it. Prints a JSON line a case.
#
#   ignis-collective run -n 4 bench/steps.rb cpu|cuda [--rows 2] [--length 128] [--steps 5] [--layers 12]
#     [--vocabulary 50257] [--cases plain,overlap]
#
# The cases take turns step by step, so that a change in the machine's speed meets all alike.

require "benchmark"
require "json"
require "optparse"
require "tmpdir"
require "torch"
require_relative "../lib/ignis/collective"
require_relative "../examples/support/gpt2"

C = Ignis::Collective

def milliseconds(&) = Benchmark.realtime(&) * 1000

def timed(comm)
  comm.barrier
  milliseconds { yield.then { comm.barrier } }
end

def median(numbers) = numbers.sort[numbers.size / 2].round(1)

# One way to train. That named "alone" averages nothing.
class Trainer
  attr_reader :name, :model, :optimizer, :backward_ms, :sync_ms

  def initialize(name, model, comm)
    @name = name
    @model = model
    @backward_ms = []
    @sync_ms = []
    @parallel = C::DataParallel.new(model, comm, overlap: name.include?("overlap")) unless name == "alone"
    adamw = ->(parameters) { Torch::Optim::AdamW.new(parameters, lr: 1e-4) }
    @optimizer = name.include?("sharded") ? C::ShardedOptimizer.new(@parallel, &adamw) : adamw.call(model.parameters)
  end

  def step(rows)
    optimizer.zero_grad
    loss = model.call(rows)
    @backward_ms << milliseconds { loss.backward }
    @sync_ms << milliseconds { @parallel&.sync_gradients }
    optimizer.step
    GC.start
  end
end

def write_plainly(path, bytes)
  chunk = Random.bytes(2 << 20)
  File.open(path, "wb") { |file| (bytes / chunk.size).times { file.write(chunk) }.then { file.fsync } }
end

# The block's value, and the MiB by which it has raised the process's resident memory at most.
def with_peak_memory
  kib = ->(field) { File.read("/proc/self/status")[/#{field}:\s*(\d+)/, 1].to_i }
  before = peak = kib.call("VmRSS")
  watcher = Thread.new { loop { sleep(0.01).then { peak = [peak, kib.call("VmRSS")].max } } }
  [yield, (peak - before) / 1024]
ensure
  watcher.kill
end

def saving(trainer, comm, bytes)
  folder = comm.broadcast_object((Dir.mktmpdir if comm.rank.zero?))
  saves, writes = Array.new(3) do |round|
    save = -> { C::Checkpoint.save("#{folder}/#{round}", comm, model: trainer.model, optimizer: trainer.optimizer) }
    [with_peak_memory { timed(comm, &save) }, timed(comm) { write_plainly("#{folder}/#{round}-#{comm.rank}", bytes) }]
  end.transpose
  FileUtils.rm_r(folder) if comm.rank.zero?
  { case: "save", ms: median(saves.map(&:first)), plain_write_ms: median(writes), more_mib: saves.map(&:last).max }
end

options = { rows: 2, length: 128, steps: 5, layers: 12, vocabulary: GPT2::SMALL["vocab_size"],
            cases: ["alone", "plain", "overlap", "sharded", "sharded overlap"] }
device, = OptionParser.new do |flags|
  %i[rows length steps layers vocabulary].each { |name| flags.on("--#{name} N", Integer) }
  flags.on("--cases LIST", Array)
end.parse(ARGV, into: options)

C::Communicator.from_env(device: device || "cpu", timeout: 30) do |comm|
  place = comm.device == :cpu ? "cpu" : "cuda:#{comm.device}"
  config = GPT2::SMALL.merge("n_layer" => options[:layers], "vocab_size" => options[:vocabulary])
  trainers = options[:cases].map { |name| Trainer.new(name, GPT2.new(config).to(place).tap { GC.start }, comm) }
  rows = Torch.randint(config["vocab_size"], [options[:rows], options[:length] + 1]).to(place, dtype: :int64)
  times = Array.new(2 + options[:steps]) { trainers.map { |trainer| timed(comm) { trainer.step(rows) } } }
  lines = trainers.zip(times.drop(2).transpose).map do |trainer, own|
    { case: trainer.name, ms: median(own), range: own.minmax.map(&:round),
      backward_ms: median(trainer.backward_ms.drop(2)), sync_ms: median(trainer.sync_ms.drop(2)) }
  end
  if (sharded = trainers.find { |trainer| trainer.name == "sharded" })
    bytes = sharded.model.parameters.sum(&:numel) * 4
    lines << { case: "state", share: comm.all_reduce_value(sharded.optimizer.state_bytes, op: :max) / (2.0 * bytes) }
    lines << saving(sharded, comm, 3 * bytes / comm.size)
  end
  lines.each { |line| puts JSON.generate({ device:, ranks: comm.size, **line }) } if comm.rank.zero?
end
