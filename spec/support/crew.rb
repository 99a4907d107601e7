# frozen_string_literal: true

require "socket"
require "timeout"

# Real processes that run the code they are sent, with the variables that torchrun would give them. In that
# code, the methods of spec/rank/main.rb are at hand.
class Crew
  # What a process raised, and when.
  Raised = Struct.new(:name, :message, :ranks, :time)
  MAIN = File.expand_path("../rank/main.rb", __dir__)
  PATIENCE = 120

  attr_reader :port, :pids

  def self.now = Process.clock_gettime(Process::CLOCK_MONOTONIC)

  # Keeps a port from every other use, while rank 0 can still listen at it.
  def self.reserve_port
    Socket.new(:INET, :STREAM).tap do |socket|
      socket.bind(Addrinfo.tcp("127.0.0.1", 0))
      socket.setsockopt(:SOCKET, :REUSEADDR, true)
    end
  end

  # The block gives a process more variables. +prefixes+ are commands that the processes are run under.
  def initialize(count, env: {}, prefixes: [])
    @reservation = Crew.reserve_port
    @port = @reservation.local_address.ip_port
    @lines = []
    @pids = Array.new(count) do |rank|
      launch({ "RANK" => rank.to_s, "WORLD_SIZE" => count.to_s, "MASTER_ADDR" => "127.0.0.1", "MASTER_PORT" => port.to_s,
               "RUBYOPT" => nil, **env, **(block_given? ? yield(rank) : {}) }, *prefixes[rank])
    end
  end

  def everyone = pids.each_index.to_a

  def start(code, on: everyone) = on.each { |rank| @lines[rank].write(Marshal.dump(code)) }

  # Each process's value, or what it raised.
  def outcomes(of: everyone)
    Timeout.timeout(PATIENCE) { of.map { |rank| Marshal.load(@lines[rank]) } } # rubocop:disable Security/MarshalLoad
  end

  def try(code, on: everyone) = outcomes(of: start(code, on:))

  def run(code, on: everyone)
    try(code, on:).each { |outcome| raise "a rank raised #{outcome.name}: #{outcome.message}" if outcome.is_a?(Raised) }
  end

  # Returns the time.
  def signal(name, rank) = Crew.now.tap { Process.kill(name, pids[rank]) }

  def status_of(rank) = Timeout.timeout(PATIENCE) { Process.wait2(pids[rank]).last }.tap { pids[rank] = nil }

  def close
    pids.compact.each { |pid| Process.kill("KILL", pid) }.each { |pid| Process.wait(pid) }
    pids.fill(nil)
    [*@lines, @reservation].each(&:close)
  end

  private

  def launch(env, *prefix)
    ours, theirs = UNIXSocket.pair
    @lines << ours
    spawn(env, *prefix, RbConfig.ruby, MAIN, 3 => theirs).tap { theirs.close }
  end
end
