# frozen_string_literal: true

# Runs large jobs on one machine, each through a kill and a shrink, and prints what they take as a Markdown table.
#
#   ruby bench/scale.rb [PROCESSESxRANKS ...]
#
# Eight processes stand in for each host. The default is 64x1 256x1 128x8.

require "json"
require "socket"
require_relative "../lib/ignis-collective"

C = Ignis::Collective

# One process of such a job.
class Member
  PER_HOST = 8
  REPEATS = 100
  # Where Linux's tcp_info has the bytes that a socket has sent.
  BYTES_SENT = 200

  def initialize(rank, world_size, host_ranks, master)
    ENV["IGNIS_HOST_ID"] = (rank / PER_HOST).to_s
    before = processor_time
    @comm = C::Communicator.open(rank:, world_size:, host_ranks:, master:, timeout: 600)
    @figures = { start: processor_time - before }
  end

  def run
    [1 << 8, 1 << 14, 1 << 18].each { |count| check_sum(count) }
    @figures.update(connections: sockets.size, bytes: bytes_of_agreement, memory: kibibytes("VmRSS") / 1024.0)
    check_sum(1 << 14, algorithm: :direct)
    lose_one
    check_sum(1 << 14)
    @figures.tap { @comm.destroy! }
  end

  private

  def processor_time = Process.clock_gettime(Process::CLOCK_PROCESS_CPUTIME_ID)
  def now = Process.clock_gettime(Process::CLOCK_MONOTONIC)
  def kibibytes(field) = File.read("/proc/self/status")[/#{field}:\s+(\d+)/, 1].to_i

  def check_sum(count, **options)
    tensors = @comm.local_ranks.map { |rank| C::Buffer.zeros(count, dtype: :int32).fill(rank) }
    expected = [(0...@comm.size).sum].pack("l") * count
    raise "a wrong sum" unless @comm.all_reduce(tensors, **options).all? { |sum| sum.to_binary == expected }

    tensors.each(&:free)
  end

  # The tcp_info of each connection.
  def sockets
    Dir.children("/proc/self/fd").filter_map do |number|
      socket = Socket.for_fd(number.to_i).tap { _1.autoclose = false }
      socket.getsockopt(:TCP, :INFO).data if socket.remote_address.ip?
    rescue SystemCallError, ArgumentError
      nil
    end
  end

  # A barrier is an agreement and nothing else.
  def bytes_of_agreement
    sent = -> { sockets.sum { |info| info.unpack1("Q", offset: BYTES_SENT) } }
    before = @comm.barrier.then { sent.call }
    REPEATS.times { @comm.barrier }
    (sent.call - before).fdiv(REPEATS).tap { @comm.barrier }
  end

  def lose_one
    start = @comm.barrier.then { now }
    Process.kill("KILL", Process.pid) if @comm.rank == PER_HOST
    loop { @comm.barrier }
  rescue C::PeerLostError => e
    @figures[:loss] = now - (start ||= now)
    shrink_without(e.ranks)
    @figures[:shrink] = now - start
  end

  def shrink_without(ranks)
    raise "#{ranks} were named" unless ranks.first == PER_HOST * @comm.devices.size

    size = @comm.size - ranks.size
    @comm = @comm.shrink
    raise "the shrink has kept #{@comm.size} ranks" unless @comm.size == size
  end
end

# The figures of each process that has survived.
def run_job(processes, ranks)
  master = TCPServer.open("127.0.0.1", 0) { |server| "127.0.0.1:#{server.addr[1]}" }
  reader, writer = IO.pipe
  processes.times { |rank| fork { writer.write("#{JSON.generate(Member.new(rank, processes, ranks, master).run)}\n") } }
  writer.close
  reader.readlines.map { |line| JSON.parse(line, symbolize_names: true) }.tap do |figures|
    Process.waitall
    abort "Only #{figures.size} of #{processes} processes have finished." unless figures.size == processes - 1
  end
end

puts "| processes | ranks | memory, MiB | connections | bytes of agreement | processor time to start, s | " \
     "the loss is raised, s | shrunk, s |", "|---|---|---|---|---|---|---|---|"
(ARGV.empty? ? %w[64x1 256x1 128x8] : ARGV).each do |job|
  processes, ranks = job.split("x").map { |number| Integer(number) }
  figures = run_job(processes, ranks)
  most = ->(name) { figures.map { |one| one[name] }.max.round(2) }
  cells = [processes, processes * ranks, *%i[memory connections bytes].map(&most),
           figures.sum { |one| one[:start] }.round(2), *%i[loss shrink].map(&most)]
  puts "| #{cells.join(" | ")} |"
  $stdout.flush
end
