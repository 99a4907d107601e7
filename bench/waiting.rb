# frozen_string_literal: true

# Under the launcher: the share of a core that each rank uses while it waits a second for rank 0.

require "json"
require_relative "../lib/ignis/collective"

def clocks = [Process::CLOCK_PROCESS_CPUTIME_ID, Process::CLOCK_MONOTONIC].map { |clock| Process.clock_gettime(clock) }

comm = Ignis::Collective::Communicator.from_env(device: :cpu)
tensor = Ignis::Collective::Buffer.zeros(256)
comm.barrier
sleep 1 if comm.rank.zero?
before = clocks
comm.all_reduce(tensor)
used, waited = clocks.zip(before).map { |now, earlier| now - earlier }
puts JSON.generate(size: tensor.nbytes, percent: 100 * used / waited) unless comm.rank.zero?
