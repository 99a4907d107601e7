# frozen_string_literal: true

# Trains a small classifier on several ranks. Each rank has its own copy of the network and its own share of
# every batch; the gem averages their gradients, so all copies take the same step.
#
#   ruby examples/data_parallel.rb FILE.csv [--ranks 4] [--epochs 15] [--device cpu|GPU_ID]
#   ignis-collective run -n 4 examples/data_parallel.rb FILE.csv
#
# Each row of the file is numbers, and the last is the label. Every fifth row is held out.

require "optparse"
require_relative "../lib/ignis/collective"
require_relative "support/dataset"
require_relative "support/network"

C = Ignis::Collective
BATCH = 64

def options_from(arguments)
  options = { ranks: 4, epochs: 15 }
  parser = OptionParser.new("Usage: data_parallel.rb FILE.csv [options]") do |flags|
    flags.on("--ranks N", OptionParser::DecimalInteger, "ranks to train on, if there is no launcher (4)")
    flags.on("--epochs N", OptionParser::DecimalInteger, "passes over the training rows (15)")
    flags.on("--device DEVICE", /\A(?:cpu|\d+)\z/, "cpu or a GPU id (all the GPUs, if there are any)")
  end
  files = parser.parse(arguments, into: options)
  abort parser.help unless files.one? && options.values_at(:ranks, :epochs).all?(&:positive?)
  options.merge(file: files.first)
end

def placement(ranks:, device: nil, **)
  return { host_ranks: ranks } if device == "cpu" || (device.nil? && C.gpu_count.zero?)

  { gpu_ids: Array.new(ranks) { |rank| device ? device.to_i : rank % C.gpu_count } }
end

# Under a launcher, each process is one rank.
def communicator(options)
  launched = C::Communicator.from_env(device: Integer(options[:device], exception: false) || options[:device]&.to_sym)
  return launched if launched.world_size > 1

  launched.destroy!
  C::Communicator.open(**placement(**options))
end

# One step on one batch. Returns the batch's mean loss.
def train_on(batch, comm, networks, buffers)
  # Shares may differ in size, so each is scaled to make the average over ranks the mean over the batch.
  scale = comm.size.fdiv(batch.size)
  comm.local_ranks.zip(networks, buffers) do |rank, network, buffer|
    loss, gradient = network.loss_and_gradient(batch[*comm.shard_range(batch.size, rank)], scale)
    buffer.copy_from(gradient << loss)
  end

  comm.all_reduce(buffers, op: :avg)

  losses = networks.zip(buffers).map do |network, buffer|
    *gradient, loss = buffer.to_a
    network.step(gradient)
    loss
  end
  losses.first
end

def train(comm, data, epochs)
  networks = comm.local_ranks.map { Network.new(data.features, data.classes) }
  buffers = comm.devices.map { |device| C::Buffer.zeros(networks.first.size + 1, device:) }
  1.upto(epochs) do |epoch|
    batches = data.training.shuffle(random: Random.new(epoch)).each_slice(BATCH)
    loss = batches.sum { |batch| train_on(batch, comm, networks, buffers) * batch.size } / data.training.size
    puts format("epoch %<epoch>2d  loss %<loss>.6f", epoch:, loss:) if comm.rank.zero?
  end
  networks.first
end

begin
  options = options_from(ARGV)
  data = Dataset.new(options[:file])
  comm = communicator(options)
  puts "#{data}; #{comm.size} ranks on #{comm.device == :cpu ? "the host" : "GPUs"}" if comm.rank.zero?
  network = train(comm, data, options[:epochs])
  puts "weights #{network.digest}", (data.score { |inputs| network.predict(inputs) }) if comm.rank.zero?
  comm.destroy!
rescue NumberTable::Error, OptionParser::ParseError, ArgumentError, C::Error => e
  abort "data_parallel.rb: #{e.message}"
end
