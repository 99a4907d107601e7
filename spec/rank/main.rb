# frozen_string_literal: true

# One process of a Crew.

require "timeout"
require_relative "../../lib/ignis-collective"
require_relative "../support/crew"
require_relative "../support/environment"
require_relative "../support/libraries"
require_relative "../support/cuda" if Libraries.load(:ffi)
require_relative "../support/reference"

C = Ignis::Collective
Warning[:experimental] = false # IO::Buffer
require_relative "group_trial"
require_relative "interruptions"
require_relative "large_world"
require_relative "plan_trial"
require_relative "repertoire"
require_relative "resources"
require_relative "scheduler"

def rank = ENV.fetch("RANK").to_i
def now = Crew.now
def with_env(...) = Environment.with_env(...)

ENV["IGNIS_HOST_ID"] = (rank / ENV["SPEC_PER_HOST"].to_i).to_s if ENV["SPEC_PER_HOST"]

# +local_ranks+ may be an Array of each process's. SPEC_GPUS says how many GPUs the ranks are shared out over.
def open_communicator(local_ranks = 1, timeout: 30, **options)
  world_size, gpus = ENV.values_at("WORLD_SIZE", "SPEC_GPUS").map(&:to_i)
  counts = local_ranks.is_a?(Array) ? local_ranks : [local_ranks] * [world_size, rank + 1].max
  ids = Array.new(counts[rank]) { |index| (counts.first(rank).sum + index) * gpus / counts.sum }
  C::Communicator.open(**(gpus.zero? ? { host_ranks: ids.size } : { gpu_ids: ids }), rank:, world_size:, timeout:, **options)
end

# Makes +comm+ that of a newcomer to the others' job.
def join_job(local_ranks = 1, timeout: 30, **options)
  gpus = ENV["SPEC_GPUS"].to_i
  @comm = C::Communicator.join(**(gpus.zero? ? { host_ranks: local_ranks } : { gpu_ids: [rank % gpus] * local_ranks }), timeout:, **options)
end

def await_newcomers(count = 1) = (sleep 0.01 until comm.waiting >= count)

def grow_by(count = 1, **options)
  await_newcomers(count)
  @comm = comm.grow(**options)
end

def comm = @comm ||= open_communicator

# Replaces +comm+ with one that has a short timeout. The processes meet first, so that their start does not count towards it.
def reopen(timeout:)
  roll_call
  comm.destroy!
  @comm = open_communicator(timeout:)
  roll_call
end

def buffer(numbers, dtype: :float32) = C::Buffer.from(numbers, dtype:, device: comm.device)
def values(tensors) = tensors.is_a?(Array) ? tensors.map { values(_1) } : tensors&.to_a

# The different values in a long Buffer or String of int32. It is quick if there is only one.
def distinct(tensor)
  bytes = tensor.is_a?(String) ? tensor : tensor.to_binary
  (bytes == bytes[0, 4] * (bytes.size / 4) ? bytes[0, 4] : bytes).unpack("l*").uniq
end

# The sum of all the processes' ranks, counted from 1.
def roll_call(communicator = comm) = communicator.all_reduce(C::Buffer.from([rank + 1], device: communicator.device)).to_a.first

def outcome
  yield
rescue StandardError, NotImplementedError, Interrupt => e
  Crew::Raised.new(e.class.name.delete_prefix("Ignis::Collective::"), e.message, (e.ranks if e.respond_to?(:ranks)), now)
end

# Returns the thread, once it waits.
def waiting(thread)
  sleep 0.01 until thread.stop?
  thread.tap { Crew.await_sleep(Process.pid, thread.native_thread_id) }
end

# Runs the block in a new thread, once this one waits.
def once_waiting(&action) = Thread.new(Thread.current) { |caller| waiting(caller) && action.call }

def scope = binding

LINE = UNIXSocket.for_fd(3)
def report(value) = LINE.write(Marshal.dump(value))

report(outcome { scope.eval(Marshal.load(LINE)) }) until LINE.eof? # rubocop:disable Security/MarshalLoad
