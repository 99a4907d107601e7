# frozen_string_literal: true

# Times calls on another tensor of cuMemAlloc memory each time, queued on a stream, in one rank of a job whose ranks are
# all on GPU 0. Rank 0 prints a line of JSON for each case whose name matches the pattern.
#
#   ignis-collective run -n 4 bench/queued.rb [PATTERN]

require "json"
require_relative "../lib/ignis/collective/cli"
require_relative "support/timing"

C = Ignis::Collective
COMM = C::Communicator.from_env(device: 0, timeout: 20)
STREAM = C::Stream.new(device: 0)
RANKS = COMM.size
SIZES = [1 << 10, 64 << 10, 4 << 20, 256 << 20].freeze
ONLY = Regexp.new(ARGV.fetch(0, ""))
Foreign = C::CLI.const_get(:Bench)::Foreign

# Each batch has a call on every tensor, and one wait.
def time(tensors, &)
  own = Timing.microseconds(tensors.size, meeting: -> { COMM.all_reduce_value(0.0) }) do
    tensors.each(&)
    STREAM.synchronize
  end
  COMM.all_reduce_value(own, op: :max)
end

def parts_of(tensor, count) = Array.new(count) { tensor.slice(_1 * (tensor.size / count), tensor.size / count) }
def corners(tensor) = [0, tensor.size / 2, tensor.size - 1].map { tensor.slice(_1, 1).to_a.first }.uniq

# Each call, with what each of its results holds when every rank's input is filled with its rank.
def calls(whole, stream = STREAM)
  same = parts_of(whole, RANKS).first
  shards = parts_of(same, RANKS)
  to, from = [1, -1].map { |step| (COMM.rank + step) % RANKS }
  { all_reduce: [proc { COMM.all_reduce(_1, stream:) }, [(0...RANKS).sum]],
    all_gather: [proc { COMM.all_gather(_1, into: whole, stream:) }, [*0...RANKS]],
    reduce_scatter: [proc { COMM.reduce_scatter(_1, into: shards.first, stream:) }, [(0...RANKS).sum]],
    broadcast: [proc { COMM.broadcast!(_1, root: 0, stream:) }, [0]],
    all_to_all: [proc { COMM.all_to_all(_1, into: shards, stream:) }, [*0...RANKS]],
    exchange: [proc { COMM.exchange(_1, to:, into: same, from:, stream:) }, [from]] }
end

def check(name, input, call, expected)
  [input].flatten.each { _1.fill(COMM.rank) }
  result = call.call(input)
  found = (result.is_a?(Array) ? result : parts_of(result, expected.size)).flat_map { corners(_1) }
  abort "#{name} is wrong: #{found}" unless found == expected
end

def measure(name, bytes, tensors, (call, expected), memory: :foreign)
  type = tensors.first.dtype
  return unless "#{name} #{bytes} #{type} #{memory}".match?(ONLY)

  inputs = name == :all_to_all ? tensors.map { parts_of(_1, RANKS) } : tensors
  time_us = time(inputs, &call)
  check(name, inputs.first, call, expected)
  puts JSON.generate(call: name, size: bytes, type:, memory:, ranks: RANKS, time_us:) if COMM.rank.zero?
end

SIZES.each do |bytes|
  sets = bytes > 4 << 20 ? 5 : 100
  inputs, output = [sets, RANKS].map { Foreign.new(_1 * bytes / 4, dtype: :float32, device: 0) }
  tensors = parts_of(inputs.buffer.fill(1e-30), sets)
  all = calls(output.buffer)
  all.each { |name, call| measure(name, bytes, tensors, call) }
  measure(:all_reduce, bytes, parts_of(C::Buffer.wrap(inputs.buffer, dtype: :bfloat16), sets), all[:all_reduce])
  buffers = Array.new(sets) { C::Buffer.empty(bytes / 4, device: 0).fill(1e-30) }
  measure(:all_reduce, bytes, buffers, all[:all_reduce], memory: :buffers)
  COMM.barrier
  [inputs, output, *buffers].each(&:free)
end
