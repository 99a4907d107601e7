# frozen_string_literal: true

# Splits the hidden units of a two-layer network among four ranks, and compares their gradients with one process's.
# It needs the gem ignis-collective-torch.
#
#   ruby examples/tensor_parallel.rb [cpu|cuda]

require "torch"
require_relative "../lib/ignis/collective"

C = Ignis::Collective

def leaf(tensor) = tensor.detach.clone.requires_grad!(true)

errors = C.spawn(4, device: ARGV.fetch(0, "cpu")) do |comm|
  Torch.manual_seed(0)
  device = comm.device == :cpu ? "cpu" : "cuda:#{comm.device}"
  input, first, second = [[8, 16], [16, 64], [64, 4]].map { |shape| leaf(Torch.randn(*shape).to(device) / 4) }
  input.mm(first).tanh.mm(second).square.mean.backward

  own = ->(tensor, dim) { tensor.chunk(comm.size, dim)[comm.rank] }
  shared_input, columns, rows = [input, own.call(first, 1), own.call(second, 0)].map { |tensor| leaf(tensor) }
  hidden = C::Autograd.copy(shared_input, comm).mm(columns).tanh
  C::Autograd.all_reduce(hidden.mm(rows), comm).square.mean.backward

  pairs = [shared_input, columns, rows].zip([input.grad, own.call(first.grad, 1), own.call(second.grad, 0)])
  pairs.map { |part, expected| (part.grad - expected).abs.max.item }.max
end
puts format("largest difference from one process's gradients: %<error>.1e", error: errors.max)
