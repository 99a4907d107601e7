# frozen_string_literal: true

require "socket"
require "timeout"
require_relative "soft_roce"

# Real processes that run the code they are sent, with the variables that torchrun would give them. In that
# code, the methods of spec/rank/main.rb are at hand.
class Crew
  # What a process raised, and when.
  Raised = Struct.new(:name, :message, :ranks, :time)
  MAIN = File.expand_path("../rank/main.rb", __dir__)
  UNDER_MPS = ENV.key?("CUDA_MPS_PIPE_DIRECTORY")
  # The transport between processes on one GPU.
  SHARED_GPU = UNDER_MPS ? :p2p : :cuda_ipc
  # Over loopback the gem uses TCP, so a guest with RDMA meets at its device's address.
  ADDRESS = SoftRoce::ADDRESS || "127.0.0.1"
  PATIENCE = SoftRoce.present? ? 600 : 120
  ENCRYPTED = SoftRoce.present? ? :all_but_rdma : :all

  # As under a launcher. LibTorch's threads, one a core in every process, would spin against each other and slow a spec many times.
  ONE_MATH_THREAD = { "OMP_NUM_THREADS" => "1" }.freeze

  attr_reader :port, :pids

  def self.now = Process.clock_gettime(Process::CLOCK_MONOTONIC)

  # Returns once a thread of a process sleeps, as it does in a call that waits. One that only lacks a core does not.
  def self.await_sleep(pid, thread = pid)
    Timeout.timeout(PATIENCE) { sleep 0.01 until File.read("/proc/#{pid}/task/#{thread}/stat").rpartition(") ").last.start_with?("S") }
  end

  # Keeps a port from every other use, while rank 0 can still listen at it.
  def self.reserve_port
    Socket.new(:INET, :STREAM).tap do |socket|
      socket.setsockopt(:SOCKET, :REUSEADDR, true)
      socket.bind(Addrinfo.tcp(ADDRESS, 0))
    end
  end

  # The block gives a process more variables. +prefixes+ are commands that the processes are run under.
  def initialize(count, env: {}, prefixes: [])
    @reservation = Crew.reserve_port
    @port = @reservation.local_address.ip_port
    @lines = []
    @pids = []
    @env = { "WORLD_SIZE" => count.to_s, "MASTER_ADDR" => ADDRESS, "MASTER_PORT" => port.to_s, "RUBYOPT" => nil, **ONE_MATH_THREAD,
             **SoftRoce.variables, **env }
    count.times { |rank| add(env: block_given? ? yield(rank) : {}, prefix: prefixes[rank]) }
  end

  # Starts one more process, and returns its number.
  def add(env: {}, prefix: nil)
    pids << launch({ "RANK" => pids.size.to_s, **@env, **env }, *prefix)
    pids.size - 1
  end

  def everyone = pids.each_index.to_a

  def start(code, on: everyone) = on.each { |rank| @lines[rank].write(Marshal.dump(code)) }

  # Starts code that will wait, in one process after the other, and returns once they all do.
  def start_waiting(code, on:)
    on.each do |rank|
      start(code, on: [rank])
      # A process may also sleep for a moment until another has answered it.
      3.times { sleep(0.02).then { on.each { Crew.await_sleep(pids[_1]) } } }
    end
  end

  # Each process's value, or what it raised, or what it has passed to +report+ before that.
  def outcomes(of: everyone)
    Timeout.timeout(PATIENCE) { of.map { |rank| Marshal.load(@lines[rank]) } } # rubocop:disable Security/MarshalLoad
  end

  def try(code, on: everyone) = outcomes(of: start(code, on:))

  def run(code, on: everyone)
    try(code, on:).each { |outcome| raise "a rank raised #{outcome.name}: #{outcome.message}" if outcome.is_a?(Raised) }
  end

  # Returns the time.
  def signal(name, rank)
    raise "a kill would spoil the MPS server: tag the example :kills" if name == "KILL" && UNDER_MPS

    Crew.now.tap { Process.kill(name, pids[rank]) }
  end

  def status_of(rank) = Timeout.timeout(PATIENCE) { Process.wait2(pids[rank]).last }.tap { pids[rank] = nil }

  def close
    await_exits if UNDER_MPS
    pids.compact.each { |pid| Process.kill("KILL", pid) }.each { |pid| Process.wait(pid) }
    pids.fill(nil)
    [*@lines, @reservation].each(&:close)
  end

  private

  # A process exits once its line has ended and its code has run.
  def await_exits
    @lines.reject(&:closed?).each(&:close_write)
    Timeout.timeout(40) { everyone.select { pids[_1] }.each { status_of(_1) } }
  rescue Timeout::Error
    warn "A process has not exited, and killing it may spoil the MPS server."
  end

  def launch(env, *prefix)
    # Kernels that spin on each other must all fit on the GPU at once.
    env = env.merge("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE" => (100 / env["WORLD_SIZE"].to_i).to_s) if UNDER_MPS
    ours, theirs = UNIXSocket.pair
    @lines << ours
    spawn(env, *prefix, RbConfig.ruby, MAIN, 3 => theirs).tap { theirs.close }
  end
end
