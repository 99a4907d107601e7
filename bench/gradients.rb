# frozen_string_literal: true

# Times DataParallel#sync_gradients in one rank of a job. Rank 0 prints a line of JSON for each case.
#
#   ignis-collective run -n 4 bench/gradients.rb SIZES cpu|gpu

require "json"
require "torch"
require_relative "../lib/ignis-collective"

C = Ignis::Collective

# Modules nested as dotted names say, with a parameter at each name.
class Nest < Torch::NN::Module
  def initialize(sizes, device)
    super()
    sizes.group_by { |path, _| path.first }.each do |name, members|
      below = members.map { |path, size| [path.drop(1), size] }
      next add_module(name, Nest.new(below, device)) unless below.first.first.empty?

      instance_variable_set("@#{name}", Torch::NN::Parameter.new(Torch.zeros(below.first.last, device:)))
    end
  end
end

def now = Process.clock_gettime(Process::CLOCK_MONOTONIC)
def median(numbers) = numbers.sort[numbers.size / 2]

# The seconds of one step, and those of them that the engine did not take.
def step(parallel, comm, compress)
  gradients = parallel.model.parameters.map { |parameter| parameter.grad.fill!(comm.rank) }
  comm.barrier
  comm.reset_stats
  start = now
  parallel.sync_gradients(compress:)
  whole = now - start
  mean = (comm.size - 1) / 2.0
  abort "a gradient is wrong" unless gradients.all? { |gradient| [gradient.min.item, gradient.max.item].all?(mean) }
  [whole, whole - comm.stats[:seconds]].map { |seconds| comm.all_reduce_value(seconds, op: :max) }
end

# What the comparison of the ranks' parameters adds, as a percentage of all steps. Every 100th step has one.
def check_percent(model, comm, compress)
  parallel = C::DataParallel.new(model, comm).sync_gradients(compress:)
  times = Array.new(300) do
    start = now
    parallel.sync_gradients(compress:)
    comm.all_reduce_value(now - start, op: :max)
  end
  usual = median(times)
  checking = median(times.each_slice(100).map(&:last))
  100 * (checking - usual) / (100 * usual)
end

file, place = ARGV
abort "usage: gradients.rb SIZES cpu|gpu" unless file && %w[cpu gpu].include?(place)
comm = C::Communicator.from_env(device: place == "cpu" ? :cpu : nil)
sizes = File.readlines(file).map(&:split).map { |name, size| [name.split("."), Integer(size)] }
model = Nest.new(sizes, comm.device == :cpu ? "cpu" : "cuda:#{comm.device}")
model.parameters.each { |parameter| parameter.grad = Torch.zeros_like(parameter) }
parallel = C::DataParallel.new(model, comm)

[nil, :bfloat16].each do |compress|
  whole, outside = Array.new(9) { step(parallel, comm, compress) }.drop(2).transpose.map { median(_1) * 1e6 }
  row = { ranks: comm.size, size: 4 * sizes.sum(&:last), compress:, time_us: whole, ruby_us: outside / sizes.size }
  row[:check_percent] = check_percent(model, comm, compress)
  puts JSON.generate(row) if comm.rank.zero?
end
