# frozen_string_literal: true

# Fine-tunes GPT-2 with a sharded optimizer. Started again, on any number of ranks, it goes on from its last checkpoint.
#
#   hf download distilbert/distilgpt2 config.json model.safetensors --local-dir distilgpt2
#   ignis-collective run -n 4 examples/gpt2.rb distilgpt2 TOKENS.txt [--steps 20] [--checkpoint gpt2-run]
#
# TOKENS.txt has token ids, apart by white space or commas. They are cut into rows of equal length.

require "json"
require "optparse"
require "torch"
require_relative "../lib/ignis/collective"
require_relative "support/gpt2"

C = Ignis::Collective
DEFAULTS = { steps: 20, batch: 48, length: 32, every: 5, lr: 1e-4, checkpoint: "gpt2-run" }.freeze
COUNTS = { steps: "steps of the whole run", batch: "rows a step, on all ranks together", length: "tokens a row",
           every: "steps between checkpoints" }.freeze

def options_from(arguments, options = DEFAULTS.dup)
  parser = OptionParser.new("Usage: gpt2.rb MODEL_FOLDER TOKENS.txt [options]") do |flags|
    COUNTS.each { |name, help| flags.on("--#{name} N", OptionParser::DecimalInteger, "#{help} (#{DEFAULTS[name]})") }
    flags.on("--lr RATE", Float, "AdamW's learning rate (#{DEFAULTS[:lr]})")
    flags.on("--checkpoint FOLDER", "where the run is kept (#{DEFAULTS[:checkpoint]})")
    flags.on("--device DEVICE", %w[cpu cuda], "cpu or cuda (cuda, if Torch has it)")
    flags.on("--seeded", "start from random weights, not from model.safetensors")
    flags.on("--overlap", "average during backward, which needs ignis-collective-torch")
    flags.on("--verbose", "print each step's loss and rows, and no progress bar")
  end
  folder, tokens, extra = parser.parse(arguments, into: options)
  abort parser.help unless tokens && !extra && options.values_at(*COUNTS.keys).min.positive? && options[:length] > 1
  options.merge(folder:, tokens:)
end

def read_rows(path, length, config)
  words = File.read(path, mode: "rb:BOM|UTF-8").encode("UTF-8").scrub.scan(/[^\s,\[\]]+/)
  wrong = words.find { |word| !word.match?(/\A\d+\z/) || word.to_i >= config["vocab_size"] }
  raise ArgumentError, "#{path} has #{wrong[0, 20].inspect}, which is no id below #{config["vocab_size"]}" if wrong
  raise ArgumentError, "#{path} has fewer than #{length} tokens" if words.size < length
  raise ArgumentError, "The model takes #{config["n_positions"]} tokens a row" if length > config["n_positions"] + 1

  Torch.tensor(words.first(words.size / length * length).map(&:to_i)).view([-1, length])
end

def build_model(config, options)
  Torch.manual_seed(0)
  GPT2.new(config).tap do |model|
    model.load_pretrained(C::Checkpoint.read(File.join(options[:folder], "model.safetensors"))) unless options[:seeded]
  end
end

# This rank's rows of a step. They follow from the step's number alone, so a run resumes on any number of ranks.
def rows_of(step, count, batch, comm)
  epoch, place = step.divmod(count.fdiv(batch).ceil)
  share = C::Sampler.new(count, comm, pad: false).indices(epoch, skip: place * batch)
  share.first(comm.rank.step(batch - 1, comm.size).size)
end

# Returns the mean loss of all ranks' rows.
def train_step(parallel, optimizer, rows)
  optimizer.zero_grad
  parallel.weight = rows.size(0)
  loss = parallel.model.call(rows).tap(&:backward).item if rows.size(0).positive?
  parallel.sync_gradients
  parallel.clip_grad_norm(1.0)
  optimizer.step
  GC.start # Ruby does not know how much memory dropped tensors hold.
  sums = parallel.communicator.all_reduce_value({ loss: (loss || 0) * rows.size(0), rows: rows.size(0) })
  sums[:loss] / sums[:rows]
end

def report(step, loss, own_rows, comm, options)
  rows = comm.all_gather_object(own_rows)
  return unless comm.rank.zero?

  line = format("step %<step>d/%<steps>d  loss %<loss>.6f", step:, steps: options[:steps], loss:)
  return puts "#{line}  rows #{rows.flatten.sort.join(",")}" if options[:verbose]

  print "\r[#{("#" * (30 * step / options[:steps])).ljust(30)}] #{line} #{"\n" if step == options[:steps]}"
end

# Returns the steps that the checkpoint has taken. +shape+ is that of the rows, with the size of a batch.
def resume(folder, comm, shape, **model_and_optimizer)
  state = C::Checkpoint.load(folder, comm, **model_and_optimizer) || { "steps" => 0, "shape" => shape }
  raise ArgumentError, "#{folder} is of other tokens, --length or --batch" if state["shape"] != shape

  puts "#{shape.first} rows on #{comm.size} ranks, from step #{state["steps"]}" if comm.rank.zero?
  state["steps"]
end

def train(model, data, comm, options)
  parallel = C::DataParallel.new(model, comm, overlap: options[:overlap])
  optimizer = C::ShardedOptimizer.new(parallel) { |parameters| Torch::Optim::AdamW.new(parameters, lr: options[:lr]) }
  folder, batch, steps, every = options.values_at(:checkpoint, :batch, :steps, :every)
  shape = [*data.shape, batch]
  (resume(folder, comm, shape, model:, optimizer:) + 1).upto(steps) do |step|
    rows = rows_of(step - 1, data.size(0), batch, comm)
    loss = train_step(parallel, optimizer, data[Torch.tensor(rows, dtype: :int64)])
    report(step, loss, rows, comm, options)
    next unless (step % every).zero? || step == steps

    C::Checkpoint.save(folder, comm, model:, optimizer:, state: { steps: step, shape: })
  end
end

begin
  $stdout.sync = true
  options = options_from(ARGV)
  config = JSON.parse(File.read(File.join(options[:folder], "config.json")))
  data = read_rows(options[:tokens], options[:length], config)
  C::Communicator.from_env(device: options.fetch(:device) { Torch::CUDA.available? ? "cuda" : "cpu" }) do |comm|
    device = comm.device == :cpu ? "cpu" : "cuda:#{comm.device}"
    train(build_model(config, options).to(device), data.to(device), comm, options)
  end
rescue OptionParser::ParseError, JSON::ParserError, SystemCallError, KeyError, ArgumentError, Torch::Error,
       C::Error => e
  abort "gpt2.rb: #{e.message}"
end
