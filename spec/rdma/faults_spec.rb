# frozen_string_literal: true

RSpec.describe "Faults over RDMA", :rdma do
  # Among four hosts, the agreement connects rank 0 with ranks 1 and 2 alone.
  it "raises, and goes on without the peer, if a connection's first packets are never answered" do
    crew = crew_on([0, 1, 2, 3]).tap { _1.run("roll_call") }
    crew.signal("STOP", 3)
    crew.run("comm.send(buffer([1]), dest_rank: 3); nil", on: [0])
    crew.signal("KILL", 3)
    expect(crew.try("roll_call", on: [0, 1, 2])).to all(have_raised("PeerLostError", ranks: [3]))
    expect(crew.run("roll_call(comm.shrink)", on: [0, 1, 2])).to all(eq(6))
  end

  it "raises from initialize! if every connection's first packets are lost" do
    # Before 1.19, UCX drops all of Soft-RoCE's datagrams under this setting.
    crew = crew_on([0, 1], env: { "UCX_UD_VERBS_ETH_DGID_CHECK" => "y", "IGNIS_LINK_TIMEOUT" => "4" })
    version = crew.run("C.const_get(:Native).ucx.first").first
    skip "needs a UCX before 1.19" if Gem::Version.new(version) >= Gem::Version.new("1.19")
    expect(crew.try("roll_call")).to all(have_raised("PeerLostError"))
  end

  it "does not wait in destroy! for a peer that has left first" do
    crew = crew_on([0, 1]).tap { _1.run("roll_call") }
    crew.run("comm.send(buffer([1]), dest_rank: 1); nil", on: [0])
    crew.run("comm.recv(buffer([0]), src_rank: 0); comm.destroy!; nil", on: [1])
    # It would give up after IGNIS_LINK_TIMEOUT, which is 60 s here.
    expect(crew.run("start = now; comm.destroy!; now - start", on: [0])).to all(be < 20)
  end

  it "names a process that is killed in a long transfer, writes nothing afterwards, and goes on without it" do
    crew = crew_on([0, 1, 2]).tap { _1.run("@tensor = C::Buffer.zeros(1 << 20, dtype: :int32); comm.all_reduce(@tensor); nil") }
    packets = SoftRoce.packets
    crew.start("loop { comm.all_reduce(@tensor) }")
    Timeout.timeout(Crew::PATIENCE) { sleep 0.01 until SoftRoce.packets > packets + 500 }
    crew.signal("KILL", 2)
    expect(crew.outcomes(of: [0, 1])).to all(have_raised("PeerLostError", ranks: [2]))
    expect(crew.run(<<~RUBY, on: [0, 1])).to all(eq([[7], [14]]))
      @tensor.fill(7).then { sleep 0.5 }
      [distinct(@tensor), comm.shrink.then { |rest| distinct(rest.all_reduce(@tensor)).tap { rest.destroy! } }]
    RUBY
  end
end
