# frozen_string_literal: true

RSpec.describe "The choice between RDMA and TCP", :rdma do
  let(:bytes) { 4 << 20 }

  # Broadcasts a tensor. Returns UCX's transports, the bytes that the RDMA device's packets can hold, and the bytes of TCP.
  def broadcast_in(crew)
    crew.run("roll_call")
    packets = SoftRoce.packets
    tcp_bytes = SoftRoce.tcp_bytes
    expect(crew.run("distinct(comm.broadcast!(C::Buffer.empty(#{bytes / 4}, dtype: :int32).fill(rank + 7)))")).to all(eq([7]))
    { transports: crew.run("comm.explain(:all_reduce, bytes: 4)[:ucx][:transports]").first,
      rdma: (SoftRoce.packets - packets) * SoftRoce::MTU, tcp: SoftRoce.tcp_bytes - tcp_bytes }
  end

  it "sends the data through verbs under UCX's default settings, by the counters of the device and of TCP" do
    crew = crew_on([0, 1], env: SoftRoce::FEWER_BUFFERS.transform_values { nil })
    expect(broadcast_in(crew)).to match(transports: include(SoftRoce::TRANSPORT), rdma: be >= bytes, tcp: be < bytes / 50)
  end

  it "uses RDMA on loopback if UCX_NET_DEVICES asks for it" do
    crew = crew_on([0, 1], env: { "MASTER_ADDR" => "127.0.0.1", "UCX_NET_DEVICES" => "#{SoftRoce::DEVICE}:1" })
    expect(broadcast_in(crew)).to match(transports: include(SoftRoce::TRANSPORT), rdma: be >= bytes, tcp: be < bytes / 50)
  end

  it "uses TCP between all hosts, on the master's interface alone, if one of them has no RDMA" do
    crew = crew_of(3) { { "IGNIS_HOST_ID" => _1.to_s, "UCX_TLS" => ("^ib" if _1 == 2) } }
    expect(broadcast_in(crew)).to match(transports: ["tcp/#{SoftRoce::INTERFACE}"], rdma: 0, tcp: be >= 2 * bytes)
    expect(crew.run("listening_addresses")).to all(eq([SoftRoce::ADDRESS]))
  end

  it "names the variables on every rank if one host has only RDMA and another only TCP" do
    crew = crew_of(2) { { "IGNIS_HOST_ID" => _1.to_s, "UCX_TLS" => %w[tcp rc][_1] } }
    expect(crew.try("roll_call")).to all(have_raised("TransportError", /rank 1.*needs TCP.*UCX_TLS/))
  end

  context "with a container bridge on every host" do
    let(:network) { Namespaces.new(2).tap { |hosts| 2.times { hosts.add_container_bridge(_1) } } }

    after { network.close if SoftRoce.present? }

    def roll_call_with(env)
      crew = crew_of(2, env: { "MASTER_ADDR" => network.address(0), **env }, prefixes: [0, 1].map { network.prefix(_1) })
      crew.run("[roll_call, comm.explain(:all_reduce, bytes: 4)[:ucx][:transports], listening_addresses]")
    end

    def over_the_masters_link = [0, 1].map { [3, ["tcp/front"], [network.address(_1)]] }

    it "keeps to the master's interface if the RDMA port is down" do
      expect(SoftRoce.with_port_down { roll_call_with({}) }).to eq(over_the_masters_link)
    end

    it "keeps to the master's interface if UCX_TLS excludes RDMA" do
      expect(roll_call_with("UCX_TLS" => "^ib")).to eq(over_the_masters_link)
    end
  end
end
