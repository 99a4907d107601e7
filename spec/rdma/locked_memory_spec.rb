# frozen_string_literal: true

RSpec.describe "The limit on locked memory", :rdma do
  # Two hosts, each under a limit as prlimit takes it, in bytes. They lack the privilege with which root ignores it.
  def crew_under(*limits, env: {})
    crew_on([0, 1], env:, prefixes: limits.map { ["prlimit", "--memlock=#{_1}", "setpriv", "--bounding-set=-ipc_lock"] })
  end

  [64, 8192].each do |kibibytes|
    it "fails initialize! on every rank, and prints nothing, if it is #{kibibytes} KiB on one" do
      crew = crew_under("unlimited", kibibytes << 10)
      crew.run('@output = File.open("/dev/shm", File::RDWR | File::TMPFILE); [$stdout, $stderr].each { _1.reopen(@output) }; nil')
      expect(crew.try("open_communicator")).to all(have_raised("TransportError", /rank 1.*`ulimit -l` is #{kibibytes},/))
      expect(crew.run("@output.size")).to eq([0, 0])
    end
  end

  it "does not matter over TCP" do
    crew = crew_under(64 << 10, 64 << 10, env: { "UCX_TLS" => "tcp" })
    expect(crew.run("distinct(comm.all_reduce(C::Buffer.empty(1 << 18, dtype: :int32).fill(rank + 1)))")).to all(eq([3]))
  end

  it "does not matter to a privileged process, or if only the soft limit is low" do
    crew = crew_on([0, 1], prefixes: [%w[prlimit --memlock=65536], %w[prlimit --memlock=65536:unlimited setpriv --bounding-set=-ipc_lock]])
    expect(crew.run("[roll_call, comm.explain(:all_reduce, bytes: 4)[:ucx][:transports]]")).to all(match([3, include(SoftRoce::TRANSPORT)]))
  end

  it "lets a tensor through that is larger than the limit, and names the limit for a message that cannot be registered" do
    crew = crew_under("unlimited", 256 << 20)
    crew.run("@comm = open_communicator(timeout: 120); @tensor = C::Buffer.empty(65 << 20, dtype: :int32).fill(rank + 7); nil")
    expect(crew.run("comm.broadcast!(@tensor); [0, 33 << 20, (65 << 20) - 1].flat_map { @tensor.slice(_1, 1).to_a }")).to all(eq([7, 7, 7]))
    expect(crew.try("rank.zero? ? comm.send(@tensor, dest_rank: 1) : comm.recv(@tensor, src_rank: 0); comm.barrier"))
      .to all(have_raised("TransportError", /`ulimit -l` is 262144,/))
  end
end
