# frozen_string_literal: true

RSpec.describe "ignis-collective run with nodes that come and go", :hosts do
  include Command
  include_context "with launchers"
  include_context "with elastic scripts"

  # The launchers take one port, and the ranks the next.
  let(:ports) do
    first = Crew.reserve_port
    second = Socket.new(:INET, :STREAM).tap { _1.setsockopt(:SOCKET, :REUSEADDR, true) }
    second.bind(Addrinfo.tcp(Crew::ADDRESS, first.local_address.ip_port + 1))
    [first, second]
  rescue Errno::EADDRINUSE
    retry
  end
  let(:port) { ports.first.local_address.ip_port }
  let(:path) { elastic_script }

  after { ports.each(&:close) }

  def node(flags, path = self.path, host: Crew::ADDRESS, prefix: [])
    start(*prefix, *run_command, *flags.split, "--master", "#{host}:#{port}", path, env: { "IGNIS_HOST_ID" => "node #{started.size}" })
  end

  def await_size(size, *nodes) = nodes.each { |one| eventually { one.output.scan(/ of (\d+)$/).last == [size.to_s] } }

  it "starts with MIN nodes, takes more up to MAX, and lets the one too many go when the job ends" do
    founders = Array.new(2) { node("--nnodes 2:3 -n 2") }
    await_size(4, *founders)
    late = node("--nnodes 2:3 -n 2 --tag")
    await_size(6, *founders, late)
    spare = node("--nnodes 2:3 -n 2")
    await_output(spare, /running already/)
    sleep(1.5).then { mark("done") }
    expect([*founders, late, spare].map { ending(_1) }).to eq([*[[[6, 6], 0]] * 3, [[], 0]])
    expect(late.lines.grep(/sum/)).to contain_exactly("[4] sum 6", "[5] sum 6")
    expect(remarks(spare)).to match([/running already/, "the job has ended before it admitted rank 4, rank 5"])
  end

  %w[1:4 2:4].each do |range|
    it "makes one job of four launchers that start at once on the master's host, with #{range}" do
      await_size(4, *nodes = Array.new(4) { node("--nnodes #{range}") })
      mark("done")
      expect(nodes.map { ending(_1) }).to all(eq([[4], 0]))
    end
  end

  it "grows from one node, goes on without it, and takes another after that" do
    await_size(1, first = node("--nnodes 1:2"))
    await_size(2, second = node("--nnodes 1:2"))
    first.signal("KILL")
    await_size(1, second)
    await_size(2, third = node("--nnodes 1:2"))
    mark("done")
    expect([second, third].map { ending(_1) }).to all(eq([[2], 0]))
  end

  it "goes on below MIN when a rank fails, whose node alone leaves and reports it" do
    nodes = Array.new(2) { node("--nnodes 2:3 -n 2") }
    await_size(4, *nodes)
    Process.kill("KILL", nodes.first.output[/pid (\d+)/, 1].to_i)
    expect(nodes.first.result).to match([/failed first: it was killed/, 137])
    await_size(2, nodes.last)
    mark("done")
    expect(ending(nodes.last)).to eq([[2, 2], 0])
  end

  it "turns away a late node with another -n, and one that comes to a job of a fixed size" do
    await_size(1, node("--nnodes 1:3"))
    expect(node("--nnodes 1:3 -n 2").result).to match([/another job .* the same --nnodes and -n/, 1])
    started.each(&:close)
    await_size(2, *Array.new(2) { node("--nnodes 2 --node-rank #{_1} --replace") })
    expect(node("--nnodes 2 --node-rank 1 --replace").result).to match([/running already/, 1])
  end

  it "exits with a signal that ends its waiting ranks" do
    path = elastic_script('puts "waiting" if joining?; work(grows: false)')
    await_size(1, node("--nnodes 1:2", path))
    await_output(late = node("--nnodes 1:2", path), /^waiting/)
    late.signal("TERM")
    expect(late.result.last).to eq(143)
  end

  context "with --replace" do
    def nodes(path) = Array.new(2) { node("--nnodes 2 --node-rank #{_1} -n #{_1 + 1} --replace", path) }

    it "replaces the only rank of node 0, and one of another node" do
      first, second = nodes(path)
      [[first, 0], [second, 2]].each do |owner, rank|
        Process.kill("KILL", pid_of(owner, rank, size: 3))
        pid_of(owner, rank, size: 3, nth: 2)
      end
      mark("done")
      expect([first, second].map { ending(_1) }).to eq([[[3], 0], [[3, 3], 0]])
    end

    it "succeeds on a node whose replacement is waiting when the other nodes finish" do
      both = nodes(elastic_script("mark('done') if joining?; comm; exit 3 if rank.zero?; work(grows: false)"))
      expect(both.map { ending(_1) }).to eq([[[], 0], [[2, 2], 0]])
    end

    it "fails on a node whose rank does after its last collective, though the other nodes finish later" do
      both = nodes(elastic_script("comm.barrier; exit 3 if rank.zero?; sleep 1"))
      expect(both.map { _1.result.last }).to eq([3, 0])
    end

    it "fails on every node when all ranks have failed" do
      expect(nodes(elastic_script("comm.barrier; exit 3")).map(&:result)).to all(match([/failed first: it exited with status 3/, 3]))
    end

    it "must be given to all nodes" do
      expect(["0 --replace", "1"].map { node("--nnodes 2 --node-rank #{_1}") }.map(&:result)).to all(match([/agree on --replace/, 2]))
    end
  end

  context "with an address a node", :slow do
    let(:network) { Namespaces.new(4) }

    before { skip "needs ip, and the privilege to make network namespaces" unless Namespaces.available? }
    after { network.close if Namespaces.available? }

    def node_in(host, flags = "--nnodes 3:4", master: 0) = node("#{flags} --replace", host: network.address(master), prefix: network.prefix(host))

    it "finds the job among its --peers, for a rank of node 0 and for node 0 itself" do
      flags = "--nnodes 1:2 --peers #{Array.new(4) { network.address(_1) }.join(",")}"
      first, second = [0, 1].map { |host| node_in(host, flags).tap { await_size(host + 1, _1) } }
      Process.kill("KILL", pid_of(first, 0, size: 2))
      pid_of(first, 0, size: 2, nth: 2)
      first.signal("KILL")
      await_size(1, second)
      await_size(2, again = node_in(0, flags))
      mark("done")
      expect([second, again].map { ending(_1) }).to all(eq([[2], 0]))
    end

    it "keeps a waiting node through a short cut of its link, and fails it after a long one" do
      with_env("IGNIS_LINK_TIMEOUT" => "5") do
        founders = [0, 1].map { |host| node_in(host, "--nnodes 1:2").tap { await_size(host + 1, _1) } }
        await_output(spare = node_in(2, "--nnodes 1:2"), /running already/)
        sleep(1).then { network.cut(2) }
        sleep(4.5).then { network.mend(2) }
        sleep 2
        expect(remarks(spare)).to match([/running already/])
        network.cut(2)
        expect([spare.result.last, remarks(spare).last]).to match([1, /the job at #{network.address(0)} has become unreachable/])
        mark("done")
        expect(founders.map { ending(_1) }).to all(eq([[2], 0]))
      end
    end

    it "replaces a node's only rank and takes a new node when node 0 has gone" do
      await_size(3, *(first, second, third = Array.new(3) { node_in(_1) }))
      first.signal("KILL")
      await_size(2, second, third)
      Process.kill("KILL", second.output[/pid (\d+)/, 1].to_i)
      await_output(second, / of 2$/, 2)
      await_size(3, late = node_in(3, master: 2))
      mark("done")
      expect([second, third, late].map { ending(_1) }).to all(eq([[3], 0]))
    end
  end

  { "--nnodes 3:2" => /MIN must not be above MAX/, "--nnodes 0:2" => /from 1 to 1024, or two as MIN:MAX/, "--nnodes 1:" => /MIN:MAX/,
    "--nnodes 1:2" => /1:2 needs --master/, "--nnodes 1:2 --standalone" => /for one node/, "--nnodes 1:2 --master 127.0.0.1:65535" => /below 65535/,
    "--peers 127.0.0.1" => /needs --nnodes MIN:MAX/, "--nnodes 1:2 --master 127.0.0.1:1 --peers 127.0.0.1:1" => /without ports/,
    "--nnodes 1:2 --master 127.0.0.1:1 --max-restarts 3" => /--max-restarts cannot .* --nnodes 1:2/ }.each do |flags, message|
    it("refuses #{flags}") { expect(run("run #{flags} #{__FILE__}")).to match([2, "", message]) }
  end
end
