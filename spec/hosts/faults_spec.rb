# frozen_string_literal: true

RSpec.describe "Faults across hosts", :hosts do
  { "exits" => ["exit", /left/], "destroys its communicator" => ["comm.destroy!", /left/], "execs" => ["exec 'sleep', '3'", /ended/],
    "dies while a forked child lives on" => ["fork { sleep 3; exit! }; Process.kill('KILL', $$)", /ended/] }.each do |how, (code, message)|
    it "names a process that #{how}" do
      crew = crew_on([0, 1, 2]).tap { _1.run("roll_call") }
      start = crew.start(code, on: [0]).then { Crew.now }
      expect(crew.try("roll_call", on: [1, 2])).to all(have_raised("PeerLostError", message, ranks: [0], time: be < start + 1))
      expect(crew.run("roll_call(comm.shrink)", on: [1, 2])).to eq([5, 5])
    end
  end

  { "one host" => [0, 0, 0], "two hosts" => [0, 0, 1] }.each do |hosts, layout|
    it "names a process that has died on #{hosts}, and not one that calls abort! afterwards" do
      crew = crew_on(layout).tap { _1.run("roll_call") }
      crew.signal("KILL", 1).then { crew.status_of(1) }
      crew.run("comm.abort!", on: [0])
      expect(crew.try("roll_call", on: [2])).to all(have_raised("PeerLostError", ranks: [1]))
    end

    it "names a process that has left on #{hosts}, and not one that is then stopped by a signal while it waits for it" do
      crew = crew_on(layout).tap { _1.run("roll_call") }
      crew.start_waiting("roll_call", on: [0])
      crew.signal("STOP", 0)
      crew.run("comm.destroy!", on: [1])
      %w[INT CONT].each { crew.signal(_1, 0) }
      crew.outcomes(of: [0])
      expect(crew.try("roll_call", on: [2])).to all(have_raised("PeerLostError", ranks: [1]))
    end
  end

  it "names a process that calls abort! in a receive, and not one that has left with nothing more to send" do
    crew = crew_on([0, 0, 1]).tap { _1.run("roll_call") }
    crew.run("comm.destroy!", on: [1])
    crew.run("once_waiting { comm.abort! }; outcome { comm.recv(buffer([0]), src_rank: 2) }; nil", on: [0])
    expect(crew.try("comm.recv(buffer([0]), src_rank: 0)", on: [2])).to all(have_raised("PeerLostError", ranks: [0]))
  end

  it "names all that never arrive, and none that only relays or waits for them" do
    crew = crew_on([0, 0, 1, 2, 3, 4]).tap { _1.run("reopen(timeout: 2)") }
    expect(crew.try("roll_call", on: [0, 2, 3, 5])).to all(have_raised("TimeoutError", ranks: [1, 4]))
  end

  it "blames a late sender, and not one that waits for it" do
    crew = crew_on([0, 1, 2]).tap { _1.run("reopen(timeout: 1)") }
    expect(crew.try("sleep 0.3 if rank == 1; comm.recv(buffer([0]), src_rank: rank - 1)", on: [1, 2])).to all(have_raised("TimeoutError", ranks: [0]))
  end

  it "takes a process that is stopped in the middle of a ring for late, not for a silent link", :slow do
    crew = crew_on([0, 1, 2, 3], env: { "IGNIS_LINK_TIMEOUT" => "2" })
    crew.run("@t = C::Buffer.zeros(1 << 22); reopen(timeout: 3)")
    crew.start("loop { comm.all_reduce(@t, algorithm: :ring) }")
    sleep(0.1).then { crew.signal("STOP", 2) }
    expect(crew.outcomes(of: [0, 1, 3])).to all(have_raised("TimeoutError", ranks: [2]))
  end

  { "STOP" => "TimeoutError", "KILL" => "PeerLostError" }.each do |signal, error|
    it "names a process that gets SIG#{signal} in the middle of a pipelined call", :slow do
      crew = crew_on([0, 1, 2], env: { "IGNIS_TILE_BYTES" => "65536" })
      crew.run("reopen(timeout: 2); @t = C::Buffer.zeros(1 << 22); comm.all_reduce(@t); nil")
      crew.start("loop { comm.all_reduce(@t) }")
      sleep(0.1).then { crew.signal(signal, 2) }
      expect(crew.outcomes(of: [0, 1])).to all(have_raised(error, ranks: [2]))
      expect(crew.run("comm.shrink.all_reduce(@t.fill(1)).to_binary == [2].pack('f') * @t.size", on: [0, 1])).to eq([true, true])
    end
  end

  it "writes nothing to a tensor after an interrupt, while its peer goes on sending" do
    crew = crew_on([0, 1]).tap { _1.run("@t = C::Buffer.zeros(1 << 25).fill(1); roll_call") }
    expect(crew.try(<<~RUBY)).to match([have_raised("PeerLostError", /interrupted/), true])
      rank.zero? ? loop { comm.broadcast!(@t) } : outcome { Timeout.timeout(0.05) { loop { comm.broadcast!(@t) } } }
      @t.fill(7).then { sleep 0.5 }
      @t.to_binary == [7].pack("f") * @t.size
    RUBY
  end

  it "delivers a message to a process that is stopped for longer than the link timeout, while its sender exits", :slow do
    crew = crew_on([0, 1], env: { "IGNIS_LINK_TIMEOUT" => "2" }).tap { _1.run("roll_call; @t = C::Buffer.zeros(1 << 20); nil") }
    crew.signal("STOP", 1)
    crew.start("comm.send(@t.fill(7), dest_rank: 1); exit", on: [0])
    sleep(2.5).then { crew.signal("CONT", 1) }
    expect(crew.run("comm.recv(@t, src_rank: 0).to_a.uniq", on: [1])).to eq([[7]])
  end

  it "shrinks past processes that die during the shrink" do
    crew = crew_on([0, 1, 2, 3, 4]).tap { _1.run("roll_call") }
    crew.signal("KILL", 4)
    crew.start_waiting("roll_call(comm.shrink)", on: [0, 1, 3])
    crew.signal("KILL", 0)
    expect(crew.run("roll_call(comm.shrink)", on: [2]) + crew.outcomes(of: [1, 3])).to eq([9, 9, 9])
  end

  it "shrinks to one host, and starts afresh" do
    crew = crew_on([0, 1, 1]).tap { _1.run("roll_call; comm.abort! if rank.zero?") }
    expect(crew.run("comm.shrink.then { [roll_call(_1), C::DistributedEnv.new(_1).single_host?] }", on: [1, 2])).to all(eq([5, true]))
    expect(crew.run("comm.destroy!; comm.initialize!; roll_call")).to all(eq(6))
  end

  it "does not take a forked child's exit for its parent's" do
    expect(crew_on([0, 1]).run("roll_call; Process.wait(fork { nil }); sleep 0.2; roll_call")).to eq([3, 3])
  end

  it "goes on with right results through joins, kills, pauses, interrupts and cut links", :kills, :slow do
    expect(Soak.new(seed: 3, env: mode.env).run(20).counts.keys).to include(:kill, :join, :pause, :interrupt)
  end

  it "is not disturbed by strangers at its own port or UCX's" do
    expect(crew_on([0, 1]).run(<<~'RUBY')).to eq([3, 3])
      roll_call
      own = Dir["/proc/self/fd/*"].filter_map { File.readlink(_1)[/socket:\[(\d+)/, 1] if File.symlink?(_1) }
      ports = File.readlines("/proc/net/tcp").map(&:split).select { _1[3] == "0A" && own.include?(_1[9]) }.map { _1[1][-4..].hex }
      hello = "IGNS\x03\0\0\0\0\0\x07"
      strays = ["", "GET / HTTP/1.0\r\n\r\n", "IGNS\xFF\xFF\xFF\x7F", hello, "#{hello}IGNS\x19\0\0\0#{"\0" * 25}"] * 40
      @strays = strays.product(ports).map { |bytes, port| TCPSocket.new(Crew::ADDRESS, port).tap { _1.write(bytes) } }
      @strays.first(100).each(&:close).then { sleep 0.2 }
      roll_call
    RUBY
  end
end
