# frozen_string_literal: true

RSpec.describe "UCX", :hosts do
  def two_hosts(env: {}, &more) = crew_of(2, env: { "SPEC_PER_HOST" => "1", **env }, &more)

  it "is loaded only when a peer is on another host" do
    expect(crew_of(2).run(<<~RUBY)).to all(eq([false, true]))
      [nil, rank.to_s].map { ENV["IGNIS_HOST_ID"] = _1; roll_call(open_communicator) && File.read("/proc/self/maps").include?("libucp") }
    RUBY
  end

  it "names the package in every process if one lacks it" do
    crew = two_hosts { _1 == 1 ? { "IGNIS_UCX" => "/nowhere/libucp.so.0" } : {} }
    expect(crew.try("roll_call")).to all(have_raised("TransportError", /rank 1.*libucx0.*conda-forge/))
  end

  { { "IGNIS_UCX" => "libc.so.6" } => ["TransportError", /ucp_get_version/],
    { "UCX_NET_DEVICES" => "nothing0" } => ["TransportError", /UCX_NET_DEVICES/],
    { "UCX_TLS" => "self" } => ["TransportError", /UCX_TLS/], { "IGNIS_LINK_TIMEOUT" => "soon" } => ["ArgumentError", /IGNIS_LINK_TIMEOUT/],
    { "IGNIS_GPU_DIRECT" => "maybe" } => ["ArgumentError", /IGNIS_GPU_DIRECT/] }.each do |env, error|
    it "names the fault in #{env}" do
      expect(two_hosts(env: { "UCX_LOG_LEVEL" => "fatal", **env }).try("roll_call")).to all(have_raised(*error))
    end
  end

  it "leaves Ruby its signals, its stack overflows and its compactor" do
    expect(two_hosts.run(<<~RUBY)).to all(eq([%w[HUP INT], "stack level too deep", 3]))
      seen = []
      %w[HUP INT].each { |name| trap(name) { seen << name } }
      roll_call
      %w[HUP INT].each { |name| Process.kill(name, $$).then { sleep 0.01 until seen.include?(name) } }
      deep = -> { [1].each { deep.call } }
      GC.compact
      [seen, begin; deep.call; rescue SystemStackError => e; e.message; end, roll_call]
    RUBY
  end

  it "listens only on loopback when the processes have met there" do
    expect(two_hosts(env: { "MASTER_ADDR" => "127.0.0.1" }).run("roll_call; listening_addresses")).to all(eq(["127.0.0.1"]))
  end

  it "uses next to no time while a communicator is idle, or waits" do
    expect(two_hosts.run(<<~RUBY)).to all(be < 0.1)
      used = -> { Process.clock_gettime(Process::CLOCK_PROCESS_CPUTIME_ID) }
      before = roll_call.then { used.call }
      sleep 1 if rank.zero?
      roll_call.then { used.call - before }
    RUBY
  end

  it "is refused in a child that was forked while its parent used it" do
    expect(two_hosts.run(<<~RUBY)).to all(match(/forked while its parent/))
      roll_call
      reader, writer = IO.pipe
      Process.wait(fork { writer.print outcome { open_communicator }.message })
      reader.read_nonblock(999)
    RUBY
  end

  it "is shown by info, with its version and transports or with what is missing" do
    lines = [{}, { "IGNIS_UCX" => "/nowhere" }].map { |env| ruby(File.join(ROOT, "exe/ignis-collective"), "info", env:).first[/^ +ucx.*/] }
    expect(lines).to match([%r{ available: UCX 1\.\d+\.\d+ over .*tcp/lo}, /unavailable: .*libucx0/])
  end
end
