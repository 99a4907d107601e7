# frozen_string_literal: true

# Run by spec/stand_in_spec.rb, with the kernels under ThreadSanitizer: ruby flags.rb direct|ring|tree|packets
#
# Three GPUs run a burst of all-reduces, each on its own stream. Before and after each, a kernel on each GPU alone uses
# a part of the tensor that two GPUs reduce, as a model's would. So only the kernels' own flags keep the GPUs' accesses apart.

require_relative "../../lib/ignis-collective"

C = Ignis::Collective
require_relative "../support/gallery"

GPUS = [0, 1, 2].freeze
ROUNDS = 2
# Two blocks on each GPU, so that one counts the other.
SIZE = 2 * 1024 * GPUS.size

algorithm = ARGV.first == "packets" ? Plans.all_pairs_packets(GPUS.size) : ARGV.first.to_sym
comm = C::Communicator.open(gpu_ids: GPUS)
locals = GPUS.map { C::Communicator.open(gpu_ids: [_1, _1]) }
streams = GPUS.map { C::Stream.new(device: _1) }
tensors = GPUS.map { C::Buffer.empty(SIZE, dtype: :int32, device: _1).fill(_1 + 1) }
zeros = GPUS.map { C::Buffer.zeros(1024, dtype: :int32, device: _1) }
use_alone = -> { GPUS.each { locals[_1].reduce([tensors[_1].slice(1536, 1024), zeros[_1]], stream: streams[_1]) } }

use_alone.call
ROUNDS.times do
  comm.all_reduce(tensors, algorithm:, stream: streams)
  use_alone.call
end
streams.each(&:synchronize)
p tensors.flat_map(&:to_a).uniq
