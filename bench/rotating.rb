# frozen_string_literal: true

# Times float32 calls on another String each time, in one rank of a job. Rank 0 prints a line of JSON for each case.
#
#   ignis-collective run -n 4 bench/rotating.rb

require "json"
require_relative "../lib/ignis-collective"
require_relative "support/timing"

C = Ignis::Collective
COMM = C::Communicator.from_env(device: :cpu)
RANKS = COMM.size
SIZES = [1 << 10, 64 << 10, 1 << 20, 64 << 20].freeze

def filled(number, bytes) = [number].pack("f") * (bytes / 4)
def report(**row) = (puts JSON.generate(row) if COMM.rank.zero?)

# Each batch has a call on every tensor.
def time(tensors, comm = COMM, &)
  Timing.microseconds(tensors.size, meeting: -> { comm.barrier }) do
    tensors.each(&)
    comm.barrier
  end
end

# Each call, with what it returns when every rank's input is filled with its rank.
def calls(bytes)
  whole, shard, same = [RANKS * bytes, bytes / RANKS, bytes].map { |size| filled(0, size) }
  to, from = [1, -1].map { |step| (COMM.rank + step) % RANKS }
  sum = (0...RANKS).sum
  { all_reduce: [proc { COMM.all_reduce(_1) }, filled(sum, bytes)],
    all_gather: [proc { COMM.all_gather(_1, into: whole) }, Array.new(RANKS) { filled(_1, bytes) }.join],
    reduce_scatter: [proc { COMM.reduce_scatter(_1, into: shard) }, filled(sum, bytes / RANKS)],
    broadcast: [proc { COMM.broadcast!(_1, root: 0) }, filled(0, bytes)],
    exchange: [proc { COMM.exchange(_1, to:, into: same, from:) }, filled(from, bytes)] }
end

def report_rotation(where, comm, sets)
  repeated, rotating = [[sets.first] * sets.size, sets].map { |order| time(order * 20, comm) { comm.all_reduce(_1) } }
  report(kind: :rotation, where:, size: SIZES.first, time_us: rotating, ratio: rotating / repeated)
end

SIZES.each do |bytes|
  tensors = Array.new(bytes > 1 << 20 ? 3 : 200) { filled(1, bytes) }
  calls(bytes).each do |name, (call, expected)|
    report(kind: :collective, call: name, size: bytes, time_us: time(tensors, &call))
    abort "#{name} is wrong" unless call.call(filled(COMM.rank, bytes)) == expected
  end
end

report_rotation("#{RANKS} processes", COMM, Array.new(200) { filled(0, SIZES.first) })
report(kind: :value, time_us: time([1.5] * 2000) { COMM.all_reduce_value(_1) })
if COMM.rank.zero?
  C::Communicator.open(host_ranks: RANKS) do |comm|
    report_rotation("one process", comm, Array.new(200) { Array.new(RANKS) { filled(0, SIZES.first) } })
  end
end
