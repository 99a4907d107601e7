# frozen_string_literal: true

# Torch models for one process of a Crew.

require "torch"

# Within a model, +comm+ would open another.
def main_comm = TOPLEVEL_BINDING.receiver.__send__(:comm)
def place = (device = main_comm.device) == :cpu ? "cpu" : "cuda:#{device}"
def batch(range) = Torch.tensor(range.map { |row| Array.new(3) { Math.sin((3 * row) + _1) } }).to(place)
def listed(tensor) = (tensor.dtype.start_with?("complex") ? tensor : tensor.double).detach.cpu.to_a
def gradients(model) = model.named_parameters.sort_by(&:first).map { |_, parameter| parameter.grad && listed(parameter.grad) }
def state(model) = model.named_parameters.merge(model.named_buffers(recurse: true)).transform_values { listed(_1) }

# Has nested and expanded buffers, a parameter that is transposed in memory, and one under two names.
class Stack < Torch::NN::Module
  def initialize(seed:)
    super()
    Torch.manual_seed(seed)
    @body = Torch::NN::Sequential.new(Torch::NN::Linear.new(3, 4), Torch::NN::BatchNorm1d.new(4)).to(place)
    @body.call(Torch.randn(5, 3).to(place))
    register_buffer("ids", Torch.randn(2).to(place).expand([3, 2]))
    @head = @tied = Torch::NN::Parameter.new(Torch.randn(2, 4).to(place).t)
  end

  def forward(inputs) = @body.call(inputs).tanh.matmul(@head + @tied).pow(2).mean
end

# Multiplies by a buffer, and counts its calls in another by assignment.
class Scaled < Torch::NN::Module
  attr_reader :factor, :calls

  def initialize
    super()
    @weight = Torch::NN::Parameter.new(Torch.ones(3).to(place))
    register_buffer("factor", Torch.tensor([1.0, 2.0, 3.0]).to(place))
    register_buffer("calls", Torch.tensor(0).to(place))
  end

  def forward(inputs)
    @calls += 1
    (inputs * @weight * @factor).sum
  end
end

# The number of sync_gradients calls up to the first that raises, and its message.
def steps_until_mismatch(parallel, most = 100)
  1.upto(most) do |step|
    parallel.sync_gradients
  rescue C::MismatchError => e
    return [step, e.message]
  end
  nil
end

# Parameters of any dtype, whose gradients are set by hand.
class Bag < Torch::NN::Module
  def initialize(**dtypes)
    super()
    add(**dtypes)
  end

  def add(size: 2, **dtypes)
    dtypes.each { |name, dtype| instance_variable_set("@#{name}", Torch::NN::Parameter.new(Torch.zeros([size]).to(place, dtype:))) }
    self
  end

  def give(**numbers)
    numbers.compact.each { |name, number| instance_variable_get("@#{name}").then { _1.grad = Torch.ones_like(_1) * number } }
    self
  end
end
