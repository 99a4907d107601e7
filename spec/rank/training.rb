# frozen_string_literal: true

# Training runs for one process of a Crew. Each is compared with plain Torch.rb on the whole batch.

require_relative "models"

# Large enough for several buckets. It has a parameter that no row uses, a frozen one, and one that only row 1 uses.
class Perceptron < Torch::NN::Module
  attr_reader :frozen

  def initialize(seed = 0, norm: false)
    super()
    Torch.manual_seed(seed)
    layers = [Torch::NN::Linear.new(3, 401), (Torch::NN::BatchNorm1d.new(401) if norm), Torch::NN::Tanh.new, Torch::NN::Linear.new(401, 403),
              Torch::NN::Tanh.new, Torch::NN::Linear.new(403, 399), Torch::NN::Tanh.new, Torch::NN::Linear.new(399, 1)]
    @body = Torch::NN::Sequential.new(*layers.compact)
    @unused, @frozen, @rare = Array.new(3) { Torch::NN::Parameter.new(Torch.ones(1)) }
    @frozen.requires_grad = false
    double.to(place)
  end

  def forward(rows)
    inputs = rows.empty? ? Torch.empty(0, 3).to(place) : batch(rows)
    errors = (@body.call(inputs.double) * @frozen).flatten - inputs.double.sum(1)
    errors.square.mean + (rows.include?(1) ? @rare.square.sum / rows.size : 0)
  end
end

def optimizer_of(name, parameters)
  matrices, rest = parameters.partition { _1.dim > 1 }
  options = { SGD: { momentum: 0.9 }, Adam: { amsgrad: true }, Adagrad: { initial_accumulator_value: 0.1 } }.fetch(name, {})
  Torch::Optim.const_get(name).new([{ params: matrices }, { params: rest, lr: 0.002 }], lr: 0.001, **options)
end

# A model with its optimizer and scheduler. Without +on+, it knows nothing of other ranks.
class Run
  attr_reader :model, :parallel, :optimizer, :scheduler

  def initialize(name = :AdamW, on: nil, sharded: false, norm: false, seed: 0, **options)
    @model = Perceptron.new(seed, norm:)
    C::SyncBatchNorm.convert(model, on) if on && norm
    @parallel = C::DataParallel.new(model, on, **options) if on
    @optimizer = sharded ? C::ShardedOptimizer.new(parallel) { optimizer_of(name, _1) } : optimizer_of(name, model.parameters)
    @scheduler = Torch::Optim::LRScheduler::StepLR.new(optimizer, step_size: 2, gamma: 0.5)
  end

  # Returns the gradients' norm. The block comes after backward.
  def step(rows)
    optimizer.zero_grad
    parallel&.weight = rows.size
    model.call(rows).backward
    yield self if block_given?
    norm = parallel ? parallel.sync_gradients.clip_grad_norm(0.5) : clip(0.5)
    [optimizer, scheduler].each(&:step)
    norm
  end

  def sync(rows) = model.call(rows).backward.then { parallel.sync_gradients }

  # How many buckets this step's backward has started.
  def started = parallel.instance_variable_get(:@overlap).instance_variable_get(:@started).size

  def clip(limit)
    gradients = model.parameters.filter_map(&:grad)
    Math.sqrt(gradients.sum { _1.square.sum.item }).tap { |norm| gradients.each { _1.mul!([limit / (norm + 1e-6), 1].min) } }
  end

  def tensors = model.state_dict.compact.reject { |name, _| name.end_with?("tracked") }.values
  def distance(other) = Torch.stack(tensors.zip(other.tensors).map { |own, theirs| (own - theirs).abs.max }).max.item
  def save(path, on = main_comm, **state) = C::Checkpoint.save(path, on, model:, optimizer:, state:)
  def load(path, on = main_comm) = C::Checkpoint.load(path, on, model:, optimizer:)
end

# A step's rows, and a rank's share of them. They do not divide evenly, and only some steps have row 1.
def rows_of(step) = Array.new(7 + step) { (step.even? ? 0 : 20 * step) + _1 }
def share(rows, on = comm) = rows.select.with_index { |_, index| index % on.size == on.rank }

# How far the norms and the final tensors are from those of one process.
def errors_of(name = :AdamW, steps: 5, norm: false, **options, &after_backward)
  runs = [Run.new(name, on: comm, norm:, seed: rank, **options), Run.new(name, norm:)]
  norms = Array.new(steps) { |step| (runs[0].step(share(rows_of(step)), &after_backward) - runs[1].step(rows_of(step), &after_backward)).abs }
  [norms.max, runs[0].distance(runs[1])]
end

# Rank +r+ has <tt>steps[r]</tt> batches. Two more steps of all follow, which show whether their optimizers agree.
def errors_of_join(steps, norm: false, **options)
  run = Run.new(on: comm, norm:, **options)
  alone = Run.new(norm:)
  batches = batches_of(steps)
  run.parallel.join { batches.filter_map { _1[rank] }.each { run.step(_1) } }
  batches.each { alone.step(_1.compact.flatten) }
  [run.distance(alone), 2.times { run.step(share(rows_of(_1))) && alone.step(rows_of(_1)) } && run.distance(alone)]
end

# For each step, each rank's rows or nil.
def batches_of(steps)
  Array.new(steps.max) { |step| steps.map.with_index { |count, of| Array.new(2 + of) { (9 * step) + (3 * of) + _1 } if step < count } }
end

# Seeded values that every rank can compute for every other.
def seeded(seed, *shape) = Torch.arange(shape.inject(:*)).double.mul(0.7).add(seed).sin.view(shape).to(place)
def gap(one, other) = (one - other).abs.max.item
def loss_of(result, of) = (result * seeded(10 + of, *result.shape)).sum

# How far a collective's result and its input's gradient are from those of the block, which gets all ranks' inputs and gives all results.
def errors_of_autograd(name, shapes, **options)
  inputs = shapes.each_with_index.map { |shape, of| seeded(of, *shape).requires_grad!(true) }
  expected = yield(inputs)
  expected.each_with_index.sum { |one, of| loss_of(one, of) }.backward
  own = inputs[rank].detach.clone.requires_grad!(true)
  result = C::Autograd.public_send(name, own, comm, **options)
  loss_of(result, rank).backward
  [gap(result, expected[rank]), gap(own.grad, inputs[rank].grad)]
end
