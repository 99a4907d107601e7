# frozen_string_literal: true

# Prints the seconds from `require` to the first all-reduce's result on GPU 0, for the dtype given.

start = Process.clock_gettime(Process::CLOCK_MONOTONIC)
require_relative "../lib/ignis/collective"

Ignis::Collective::Communicator.open(gpu_ids: [0] * 4) do |comm|
  tensors = comm.buffers(Array.new(4) { |rank| [rank] * 256 }, dtype: ARGV.fetch(0, "float32").to_sym)
  abort "wrong result" unless comm.all_reduce(tensors).last.to_a == [6] * 256
  puts Process.clock_gettime(Process::CLOCK_MONOTONIC) - start
end
