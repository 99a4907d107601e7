# frozen_string_literal: true

RSpec.describe "ignis-collective run --nnodes", :hosts do
  let(:folder) { Dir.mktmpdir }
  let(:port) { crew_of(0).port }
  let(:master) { ["--master", "127.0.0.1:#{port}"] }

  after { FileUtils.remove_entry(folder) }

  # The output, the errors and the status of one launcher for each list of flags.
  def launch(source, *flags)
    File.write(script = File.join(folder, "script.rb"), "require 'ignis-collective'; C = Ignis::Collective; rank = ENV['RANK'].to_i\n#{source}")
    nodes = flags.each_with_index.map do |own, node|
      env = { "RUBYOPT" => nil, "IGNIS_HOST_ID" => "node #{node}" }
      Thread.new { ruby(File.join(ROOT, "exe/ignis-collective"), "run", *own, script, env:).then { |*texts, status| [*texts, status.exitstatus] } }
    end
    Timeout.timeout(60) { nodes.map(&:value) }
  end

  def nodes(*counts, flags: [])
    counts.each_with_index.map { |count, node| [*"--nnodes #{counts.size} --node-rank #{node} -n #{count}".split, *master, *flags] }
  end

  it "numbers the ranks of nodes that have unequal numbers, as torchrun does" do
    results = launch(<<~RUBY, *nodes(2, 1, 2))
      comm = C::Communicator.from_env(device: :cpu)
      puts [*ENV.values_at(*%w[RANK LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK WORLD_SIZE]), comm.all_reduce([rank].pack("l"), dtype: :int32).unpack1("l")].join(" ")
    RUBY
    expect(results.map { |out, *rest| [out.lines(chomp: true).sort, *rest] })
      .to eq([["0 0 2 0 5 10", "1 1 2 0 5 10"], ["2 0 1 1 5 10"], ["3 0 2 2 5 10", "4 1 2 2 5 10"]].map { [_1, "", 0] })
  end

  it "takes torchrun's spelling" do
    flags = Array.new(2) { "--nnodes=2 --node_rank=#{_1} --master_addr=localhost --master_port=#{port} --nproc_per_node=1".split }
    expect(launch("p C::Communicator.from_env(device: :cpu).size", *flags)).to all(eq(["2\n", "", 0]))
  end

  it "tells the other nodes of a rank that ends before it has joined" do
    results = launch("rank == 2 ? exit(7) : C::Communicator.from_env(device: :cpu)", *nodes(1, 1, 1))
    expect(results).to match([["", /Lost rank 2/, 1], ["", /Lost rank 2/, 1], ["", /rank 2 failed first/, 7]])
  end

  it "names a rank that ends during the start, and not one that its launcher then stops" do
    # Rank 0's launcher is paused, so that the news cannot come that way first.
    results = launch(<<~RUBY, *nodes(1, 2))
      mark = File.join(__dir__, "paused")
      sleep 0.01 until rank != 2 || File.exist?(mark)
      exit!(7) if rank == 2
      Thread.new { sleep(1.5).then { Process.kill("STOP", Process.ppid) && File.write(mark, "") } } if rank.zero?
      p((C::Communicator.from_env(device: :cpu) rescue $!.ranks))
      Process.kill("CONT", Process.ppid)
    RUBY
    expect(results.first.first).to eq("[2]\n")
  end

  it "tells late ranks that they are the ones for which another node's have timed out" do
    results = launch(<<~RUBY, *nodes(1, 2))
      sleep 0.01 until rank.zero? || File.binread(ENV["IGNIS_EXITS"], 1) != "\\0"
      p((C::Communicator.from_env(device: :cpu, timeout: rank.zero? ? 0.2 : 30) rescue $!.ranks))
    RUBY
    expect(results.map(&:first)).to eq(["[1, 2]\n", "[1, 2]\n" * 2])
  end

  it "leaves a node's ranks to shrink when node 0 is lost" do
    results = launch(<<~RUBY, *nodes(1, 2))
      comm = C::Communicator.from_env(device: :cpu).tap(&:barrier)
      sleep(0.1).then { Process.kill("KILL", Process.ppid, $$) } if rank.zero?
      p(begin; comm.barrier; rescue C::PeerLostError => e; [e.ranks, comm.shrink.size]; end)
    RUBY
    expect(results.last).to eq(["[[0], 2]\n" * 2, "", 0])
  end

  it "restarts all nodes when one fails, whether the others are busy or have finished" do
    results = launch(<<~RUBY, *nodes(1, 2, flags: %w[--max-restarts 2]))
      attempt = ENV["TORCHELASTIC_RESTART_COUNT"].to_i
      comm = C::Communicator.from_env(device: :cpu).tap(&:barrier)
      rank == 2 ? exit(3) : sleep if attempt == 0
      rank == 0 ? exit(4) : exit if attempt == 1
      p [attempt, comm.all_reduce([rank + 1].pack("l"), dtype: :int32).unpack1("l")]
    RUBY
    expect(results).to match([1, 2].map { ["[2, 6]\n" * _1, /restarting the job \(2 of 2\)/, 0] })
  end

  it "refuses nodes that disagree on restarts" do
    expect(launch("", nodes(1, 1, flags: %w[--max-restarts 1]).first, nodes(1, 1).last)).to all(match(["", /agree on --max-restarts/, 2]))
  end

  it "names a node that never comes, or that disagrees" do
    expect(launch("", nodes(1, 1, flags: %w[--timeout 1]).first)).to match([["", /node 1 never arrived/, 1]])
    expect(launch("", nodes(1, 1).first, nodes(1, 1, 1)[1])).to all(match(["", /Node 1 has --nnodes 3, but node 0 has 2/, 1]))
    expect(launch("", *nodes(600, 600))).to all(match(["", /1200 ranks together/, 2]))
  end

  { "--nnodes 2" => /needs --master/, "--nnodes 2 --node-rank 2 --master a:1" => /below --nnodes/, "--nnodes 1:x" => /--nnodes takes a whole number/,
    "--master here" => /HOST:PORT/, "--master here:70000" => /HOST:PORT/ }.each do |flags, message|
    it("refuses #{flags}") { expect(launch("", flags.split)).to match([["", message, 2]]) }
  end

  it "runs bench as one rank in each process" do
    results = launch("require 'ignis/collective/cli'; exit C::CLI.run(%w[bench all_reduce -b 64K -e 64K -n 2 --device cpu --json])", *nodes(2, 1))
    expect(results).to match([[/"ranks":3,"processes":3.*"wrong":0/, "", 0], ["", "", 0]])
  end
end
