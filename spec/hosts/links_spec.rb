# frozen_string_literal: true

RSpec.describe "Hosts in network namespaces", :hosts, :slow do
  let(:network) { Namespaces.new(3) }

  before { skip "needs ip, and the privilege to make network namespaces" unless Namespaces.available? }
  after { network.close if Namespaces.available? }

  # +hosts+ has the host of each process. An RDMA device would bypass the links.
  def crew_in(hosts, env: {})
    env = { "MASTER_ADDR" => network.address(hosts.first), "IGNIS_TOKEN" => "secret", "UCX_TLS" => "^ib", **env }
    crew_of(hosts.size, env:, prefixes: hosts.map { network.prefix(_1) }).tap { _1.run("roll_call") }
  end

  # The ranks reduce 64 MiB over and over, and are in the middle of that when this returns.
  def keep_busy(crew)
    crew.run("@t = C::Buffer.zeros(1 << 24); nil")
    crew.start("loop { comm.all_reduce(@t) }")
    sleep 0.3
  end

  # Whether the tensor stays as it is now, once the link is back.
  def stays_untouched = "@t.fill(7); sleep 1; @t.to_binary == [7].pack('f') * @t.size"

  it "tells the hosts apart by itself, and gets random calls right with unequal numbers of processes on them" do
    expect(crew_in([0, 1, 0, 2, 0, 1]).run(<<~RUBY)).to all(eq([false, %i[shared_memory ucx], ["tcp/front"]]))
      60.times { Trial.new(comm, _1, largest: 300_000).run }
      comm.explain(:all_reduce, bytes: 1 << 20).then { [C::DistributedEnv.new(comm).single_host?, _1[:transports], _1[:ucx][:transports]] }
    RUBY
  end

  it "sends a tensor over the link only once each way" do
    crew = crew_in([0, 0, 1, 1])
    before = network.counters(0)
    expect(crew.run("comm.all_reduce(C::Buffer.zeros(1 << 24).fill(rank + 1)).to_binary == [10].pack('f') * (1 << 24)")).to all(be(true))
    expect(network.counters(0).zip(before).map { _1.inject(:-).fdiv(64 << 20) }).to all(be_between(1, 1.1))
  end

  it "names a process that is killed in a large transfer within a second, and goes on without it" do
    crew = crew_in([0, 0, 1, 1])
    network.throttle(1, "200mbit")
    killed = keep_busy(crew).then { crew.signal("KILL", 3) }
    expect(crew.outcomes(of: [0, 1, 2])).to all(have_raised("PeerLostError", ranks: [3], time: be < killed + 1))
    expect(crew.run("[(#{stays_untouched}), roll_call(comm.shrink)]", on: [0, 1, 2])).to all(eq([true, 6]))
  end

  it "names the host of rank 0 within 10 s of its link going silent in a large transfer, and goes on without it" do
    crew = crew_in([0, 0, 1, 2, 2])
    cut = keep_busy(crew).then { network.cut(0) }
    expect(crew.outcomes(of: [2, 3, 4])).to all(have_raised("PeerLostError", /silent/, ranks: [0, 1], time: be_between(cut + 8, cut + 10)))
    # Either of the other hosts may be the first whose silence has lasted that long.
    expect(crew.outcomes(of: [0, 1])).to all(have_raised("PeerLostError", ranks: include(2).or(include(3, 4)), time: be < cut + 10))
    expect(crew.run("@comm = comm.shrink; 10.times { Trial.new(comm, _1).run }; [comm.size, roll_call]", on: [2, 3, 4])).to all(eq([3, 12]))
    network.mend(0)
    expect(crew.run(stays_untouched)).to all(be(true))
  end

  it "notices within IGNIS_LINK_TIMEOUT a link that has gone down while nothing was sent, and lets only the majority shrink" do
    crew = crew_in([0, 1, 1], env: { "IGNIS_LINK_TIMEOUT" => "2" })
    down = network.unplug(0)
    expect(crew.try("sleep 1; roll_call")).to match([[1, 2], [0], [0]].map { have_raised("PeerLostError", ranks: _1, time: be < down + 2) })
    expect(crew.try("roll_call(comm.shrink)")).to match([have_raised("CommunicatorError", /no quorum.*quorum: false/), 5, 5])
    expect(crew.run("roll_call(comm.shrink(quorum: false))", on: [0])).to eq([1])
  end

  it "lets only the half with the first rank heal after a cut" do
    crew = crew_in([0, 0, 1, 1], env: { "IGNIS_LINK_TIMEOUT" => "2" })
    crew.run("@healer = C::CommunicatorHealer.new(comm); nil")
    network.cut(1)
    expect(crew.try("outcome { roll_call }; @healer.heal!; roll_call")).to match([3, 3, *[have_attributes(message: /no quorum/)] * 2])
  end

  it "takes back processes in any order, while the master's host has none" do
    crew = crew_in([0, 1, 2, 2])
    expect(crew.run("@healer = C::CommunicatorHealer.new(comm); @healer.heal!([0, 2])")).to eq([false, true, false, true])
    expect(crew.run("@healer.recover!(2)", on: [1, 2, 3])).to all(be(true))
    expect(crew.run("[@healer.recover!(0), comm.rank, roll_call]")).to eq(Array.new(4) { [true, _1, 10] })
  end

  it "admits a newcomer through another host once the master's has gone" do
    crew = crew_in([0, 1, 1]).tap { _1.signal("KILL", 0) }
    newcomer = crew.add(prefix: network.prefix(2))
    crew.start("roll_call(join_job(master: '#{network.address(1)}:#{crew.port}'))", on: [newcomer])
    expect(crew.run("outcome { roll_call }; @comm = comm.shrink; roll_call(grow_by)", on: [1, 2]) + crew.outcomes(of: [newcomer])).to all(eq(9))
  end

  it "lets a minority shrink if the others are known to be dead" do
    crew = crew_in([0, 0, 1])
    [0, 1].each { crew.signal("KILL", _1) }
    expect(crew.run("outcome { roll_call }; roll_call(comm.shrink)", on: [2])).to eq([3])
  end

  it "rides out a silence that is shorter than the limit" do
    crew = crew_in([0, 1])
    network.cut(1)
    crew.start("comm.all_reduce(C::Buffer.zeros(1 << 20).fill(rank + 1)).to_a.uniq")
    sleep(1.5).then { network.mend(1) }
    expect(crew.outcomes).to all(eq([3]))
  end

  it "notices that the network of UCX has gone silent, though the one of the master address works" do
    crew = crew_in([0, 1], env: { "UCX_NET_DEVICES" => "back", "IGNIS_LINK_TIMEOUT" => "3" })
    cut = keep_busy(crew).then { network.cut(1, "back") }
    expect(crew.outcomes).to all(have_raised("PeerLostError", /through UCX/, time: be < cut + 3))
  end

  it "takes no slow message for a silent link" do
    crew = crew_in([0, 1], env: { "IGNIS_LINK_TIMEOUT" => "2" })
    network.throttle(0, "40mbit")
    expect(crew.run(<<~RUBY)).to eq([[0], [0]])
      tensor = C::Buffer.zeros(4 << 20).fill(rank)
      rank.zero? ? comm.send(tensor, dest_rank: 1) : comm.recv(tensor, src_rank: 0)
      comm.barrier.then { tensor.slice(tensor.size - 1, 1).to_a }
    RUBY
  end

  it "loses no process when connections break under large transfers, again and again" do
    expect(crew_in([0, 1, 1, 2]).run(<<~RUBY)).to all(eq(10))
      tensor, main = C::Buffer.zeros(4 << 20), Thread.current
      24.times do |round|
        Thread.new { sleep(0.02 + (round * 0.002)).then { main.raise Interrupt } } if rank == round % 4
        outcome { loop { comm.all_reduce(tensor) } }
        @comm = comm.shrink.tap(&:barrier)
      end
      roll_call
    RUBY
  end

  it "lets the others finish a call after the root has exited, however slow their link" do
    crew = crew_in([0, 1, 2])
    network.throttle(1, "30mbit")
    crew.start("t = comm.broadcast!(C::Buffer.zeros(1 << 20).fill(rank + 5), algorithm: :ring); rank.zero? ? exit : t.to_a.uniq")
    expect([crew.outcomes(of: [1, 2]), crew.status_of(0).success?]).to eq([[[5], [5]], true])
  end
end
