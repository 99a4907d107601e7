# frozen_string_literal: true

# Times an exchange and an all-reduce of 1 KiB Buffers, each waited for, in one rank of a job whose processes take turns
# on GPU 0. Rank 0 prints a line of JSON.
#
#   ignis-collective run -n 4 bench/turns.rb

require "json"
require_relative "../lib/ignis-collective"
require_relative "support/timing"

C = Ignis::Collective
COMM = C::Communicator.from_env(device: 0)
CALLS = 200

def time(&) = Timing.microseconds(CALLS, meeting: -> { COMM.barrier }) { CALLS.times(&) }

zeros, sent, into = [0, COMM.rank, -1].map { C::Buffer.empty(256, device: 0).fill(_1) }
to, from = [1, -1].map { |step| (COMM.rank + step) % COMM.size }
all_reduce_us = time { COMM.all_reduce(zeros) }
time_us = time { COMM.exchange(sent, to:, into:, from:) }
abort "the exchange is wrong" unless into.to_a.all?(from)
puts JSON.generate(size: sent.nbytes, time_us:, all_reduce_us:, ratio: time_us / all_reduce_us) if COMM.rank.zero?
