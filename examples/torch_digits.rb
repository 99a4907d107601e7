# frozen_string_literal: true

# Trains a Torch.rb classifier with one process a rank. Alone, it takes the same steps on whole batches.
#
#   ignis-collective run -n 4 examples/torch_digits.rb FILE.csv [--epochs 15] [--device cpu] [--compress]
#
# Each row of the file is numbers, and the last is the label. Every fifth row is held out.

require "digest/sha2"
require "optparse"
require "torch"
require_relative "../lib/ignis/collective"
require_relative "support/dataset"

C = Ignis::Collective
BATCH = 64

def options_from(arguments)
  options = { epochs: 15 }
  parser = OptionParser.new("Usage: torch_digits.rb FILE.csv [options]") do |flags|
    flags.on("--epochs N", OptionParser::DecimalInteger, "passes over the training rows (15)")
    flags.on("--device DEVICE", /\A(?:cpu|cuda|\d+)\z/, "cpu, cuda or a GPU id (cuda, if Torch has it)")
    flags.on("--compress", "send gradients as bfloat16")
  end
  files = parser.parse(arguments, into: options)
  abort parser.help unless files.one? && options[:epochs].positive?
  options.merge(file: files.first)
end

def communicator(device)
  device ||= Torch::CUDA.available? ? "cuda" : "cpu"
  abort "torch_digits.rb: this Torch.rb has no GPU; try --device cpu" unless device == "cpu" || Torch::CUDA.available?
  comm = C::Communicator.from_env(device: { "cpu" => :cpu, "cuda" => nil }.fetch(device) { device.to_i })
  abort "torch_digits.rb: the number of ranks must divide #{BATCH}" unless (BATCH % comm.size).zero?
  comm
end

def network(data)
  Torch::NN::Sequential.new(Torch::NN::Linear.new(data.features, 64), Torch::NN::Tanh.new,
                            Torch::NN::Linear.new(64, data.classes))
end

def tensors(samples, device) = samples.transpose.map { |column| Torch.tensor(column).to(device) }

# Returns this rank's mean loss. The last batch is left out unless it is whole.
def train_epoch(parallel, optimizer, batches, inputs, labels)
  total = batches.first(inputs.size(0) / BATCH).map do |indices|
    optimizer.zero_grad
    loss = Torch::NN::F.cross_entropy(parallel.model.call(inputs[indices]), labels[indices])
    loss.backward
    parallel.sync_gradients
    optimizer.step
    loss.item
  end
  total.sum / total.size
end

def train(parallel, (inputs, labels), epochs)
  comm = parallel.communicator
  optimizer = Torch::Optim::SGD.new(parallel.model.parameters, lr: 0.1, momentum: 0.9)
  sampler = C::Sampler.new(inputs, comm)
  epochs.times do |epoch|
    loss = train_epoch(parallel, optimizer, sampler.batches(epoch, BATCH / comm.size), inputs, labels)
    loss = comm.all_reduce_value(loss, op: :avg)
    puts format("epoch %<epoch>2d  loss %<loss>.6f", epoch: epoch + 1, loss:) if comm.rank.zero?
  end
end

# Each rank scores its own share. Without shuffling, every row is in exactly one.
def evaluate(model, comm, (inputs, labels))
  batches = C::Sampler.new(inputs, comm, shuffle: false).batches(0, BATCH)
  right = Torch.no_grad { batches.sum { |rows| model.call(inputs[rows]).argmax(1).eq(labels[rows]).sum.item } }
  comm.all_reduce_value({ right:, all: batches.sum(&:size) })
end

def report(model, comm, score)
  bytes = model.parameters.map { |parameter| C::Buffer.wrap(parameter).to_binary }.join
  digests = comm.all_gather_object(Digest::SHA256.hexdigest(bytes)[0, 16])
  return unless comm.rank.zero?

  digests.each_with_index { |digest, rank| puts "rank #{rank} weights #{digest}" }
  puts format("held-out accuracy %<percent>.2f%% (%<right>d of %<all>d)",
              percent: 100.0 * score[:right] / score[:all], **score)
end

begin
  options = options_from(ARGV)
  data = Dataset.new(options[:file])
  abort "torch_digits.rb: needs at least #{BATCH} rows to train on" if data.training.size < BATCH
  comm = communicator(options[:device])
  device = comm.device == :cpu ? "cpu" : "cuda:#{comm.device}"
  puts "#{data}; #{comm.size} ranks on #{device}" if comm.rank.zero?

  Torch.manual_seed(comm.rank)
  model = network(data).to(device)
  parallel = C::DataParallel.new(model, comm, compress: (:bfloat16 if options[:compress]))
  train(parallel, tensors(data.training, device), options[:epochs])
  report(model, comm, evaluate(model, comm, tensors(data.held_out, device)))
  comm.destroy!
rescue NumberTable::Error, OptionParser::ParseError, ArgumentError, C::Error => e
  abort "torch_digits.rb: #{e.message}"
end
