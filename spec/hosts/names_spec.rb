# frozen_string_literal: true

RSpec.describe "The master's name", :slow do
  include_context "with launchers"

  let(:network) { Namespaces.new(2) }

  before { skip "needs ip, and the privilege to make network namespaces" unless Namespaces.available? }
  after { network.close if Namespaces.available? }

  # Writes a host's /etc/hosts.
  def resolve(host, *addresses) = File.write(File.join(folder, "hosts#{host}"), ["127.0.0.1 localhost\n", *addresses.map { "#{_1} first\n" }].join)

  def start_on(host, *command, env: {})
    File.write(switch = File.join(folder, "nsswitch#{host}"), "hosts: files\n")
    File.write(resolver = File.join(folder, "host.conf#{host}"), "multi on\n")
    mounts = "mount --bind #{folder}/hosts#{host} /etc/hosts && mount --bind #{switch} /etc/nsswitch.conf"
    start(*network.prefix(host), "sh", "-c", "#{mounts} && exec \"$@\"", "sh", *command, env: { "RESOLV_HOST_CONF" => resolver, **env })
  end

  def node(host, master: "first:29500", timeout: 40)
    start_on(host, *run_command, "--nnodes", 2, "--node-rank", host, "--master", master, "--timeout", timeout, "--no-ruby", "true")
  end

  it "may resolve late, or at first to an old address" do
    resolve(0)
    resolve(1, "127.0.0.9")
    nodes = [node(0), node(1)]
    eventually { File.exist?(File.join(home, ".ignis-collective/token")) }.then { sleep 0.7 }
    2.times { resolve(_1, network.address(0)) }
    expect(nodes.map { _1.result.last }).to eq([0, 0])
  end

  it "may have several addresses, of which another host knows only one" do
    resolve(0, network.address(0), network.address(0, "back"), network.address(0))
    resolve(1, network.address(0, "back"))
    expect([node(0), node(1)].map(&:result)).to all(eq(["", 0]))
  end

  it "may resolve to loopback on its own host, even if no launcher says that there are others", :hosts do
    resolve(0, "127.0.1.1")
    resolve(1, network.address(0))
    path = script("p comm.all_reduce_value(1)")
    env = { "WORLD_SIZE" => "2", "IGNIS_MASTER" => "first:29500", "UCX_TLS" => "^ib" }
    expect(Array.new(2) { start_on(_1, RbConfig.ruby, path, env: { **env, "RANK" => _1.to_s }) }.map(&:result)).to all(eq(["2\n", 0]))
  end

  it "is named in the timeout if it never resolves, or is localhost on node 0 alone" do
    resolve(0)
    resolve(1)
    nodes = [node(0, master: "localhost:29500", timeout: 1), node(1, master: "#{network.address(0)}:29500", timeout: 1), node(1, timeout: 1)]
    expect(nodes.map(&:result))
      .to match([[/loopback address, which other nodes cannot reach/, 1], [/not localhost/, 1], [/"first" does not resolve/, 1]])
  end
end
