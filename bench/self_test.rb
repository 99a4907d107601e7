# frozen_string_literal: true

# Prints what the self-test adds to a communicator's start, with a process a rank.
#
#   ruby bench/self_test.rb [--mps] [PROCESSES...]
#
# The ranks are on the GPUs, or on the host if there are none. With --mps, they share GPU 0 under a private MPS server,
# and take the route of distinct GPUs.

require "benchmark"
require_relative "../lib/ignis/collective"
require_relative "support/mps"

C = Ignis::Collective
ROUNDS = 9

# The milliseconds of one start in its slowest process. Idle memory is given back first, so each start allocates anew.
def start(meeting, wish)
  ENV["IGNIS_SELF_TEST"] = wish
  C.release_memory
  meeting.barrier
  comm = nil
  seconds = Benchmark.realtime { comm = C::Communicator.from_env }
  links = comm.explain(:all_reduce, bytes: 8, algorithm: :direct)
  abort "A link has failed: #{links}" if links.key?(:failed_tests)
  [1e3 * meeting.all_gather_object(seconds).max, links[:transports]].tap { comm.destroy! }
end

def measure(processes)
  C.spawn(processes, device: :cpu) do |meeting|
    start(meeting, "off")
    first, transports = start(meeting, "on")
    off, on = Array.new(ROUNDS) { %w[off on].map { start(meeting, _1).first } }.transpose.map { _1.sort[ROUNDS / 2] }
    "| #{processes} | #{transports.join(", ")} | #{[off, on - off, first - off].map { _1.round(1) }.join(" | ")} |"
  end.first
end

is_under_mps = ARGV.delete("--mps")
ENV.update("IGNIS_ISOLATE" => "streams", "CUDA_VISIBLE_DEVICES" => "0") if is_under_mps
puts "| processes | links | a start without it, ms | it adds, ms | the first time, with its kernels' loading, ms |",
     "|---|---|---|---|---|"
(ARGV.empty? ? [2, 4, 8] : ARGV.map { Integer(_1) }).each do |processes|
  puts is_under_mps ? Mps.serving(processes) { measure(processes) } : measure(processes)
end
