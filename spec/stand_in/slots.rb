# frozen_string_literal: true

is_mapped = ENV.fetch("STAND_IN_PEERS") != "none"

# Run by spec/stand_in_spec.rb.
RSpec.describe "What reaches the driver between processes", mode: Helpers::A_GPU_EACH do
  let(:crew) { standing_crew(3) }
  let(:exchange) { "comm.exchange(@a, to: (rank + 1) % 3, into: @b, from: (rank - 1) % 3)" }

  # The log of a call's second run, after the code that makes its tensors.
  def logged(crew, tensors, call)
    # A launch is logged as it ends, which a call need not wait for.
    finished = "#{call}; Cuda.on(comm.device) { Cuda.call(:cuCtxSynchronize) }"
    crew.run("#{tensors}; #{finished}")
    StandIn.logged { crew.run(finished) }
  end

  # How often each kernel has run, and the copies.
  def work(...) = logged(...).filter_map { _1[/\Alaunch kernel=(\w+)/, 1] || _1[/\Acopy/] }.tally
  def blocks(...) = logged(...).filter_map { _1[/\Agrid blocks=(\d+)/, 1]&.to_i }
  def pair(count) = "@a, @b = Array.new(2) { foreign([1] * #{count}) }"

  { 100 => "eager", 17_000 => "slots" }.each do |count, kernel|
    it "launches #{kernel} once a process for every collective of #{count} floats, and copies nothing" do
      expect(work(crew, "@all = Repertoire.new(comm, #{count})", "@all.make")).to eq(kernel => 3 * 12)
    end
  end

  it "sends up to 64 KiB as packets where the links are mapped" do
    expect([16_384, 16_385].map { work(crew, pair(_1), "comm.all_reduce(@a)") }).to eq([{ (is_mapped ? "eager" : "slots") => 3 }, { "slots" => 3 }])
  end

  it "addresses only long Buffers, and only if every process has one" do
    tensors = ["buffer([1] * (1 << 20))", "buffer([1] * ((1 << 20) - 1))", "(rank == 1 ? foreign([1] * (1 << 20)) : buffer([1] * (1 << 20)))"]
    expect(tensors.map { work(crew, "@a = #{_1}", "comm.all_reduce(@a)") })
      .to eq([is_mapped ? { "direct" => 3 } : { "slots" => 3 }, { "slots" => 3 }, { "slots" => 3 }])
  end

  it "launches once for many tensors, after one launch that writes their addresses if they are hundreds" do
    expect([50, 300].map { work(crew, "@list = Array.new(#{_1}) { foreign([1] * 500) }", "comm.all_reduce_many(@list)") })
      .to match([{ "slots" => 3 }, { "slots" => 3, "spill" => be_between(3, 6) }])
  end

  it "launches once for each set of alike calls in a group" do
    call = "comm.group { @list.each_with_index { |tensor, index| comm.all_reduce(tensor, op: index.odd? ? :max : :sum) } }"
    expect(work(crew, "@list = Array.new(6) { foreign([1] * 17_000) }", call)).to eq("slots" => 6)
  end

  context "with many multiprocessors" do
    let(:crew) { crew_of(3, env: { "STAND_IN_MULTIPROCESSORS" => "40" }) }

    it "takes 32 blocks, or as few as any process allows" do
      expect(blocks(crew, pair(3 << 18), "comm.all_reduce(@a)")).to eq([32] * 3)
      crew.run("comm.destroy!; @comm = with_env('IGNIS_MAX_BLOCKS' => %w[128 2 128][rank]) { open_communicator }; nil")
      expect([2500, 300_000].map { blocks(crew, pair(_1), "comm.all_reduce(@a)") }).to all(eq([2] * 3))
    end

    it "ends a call only when all its blocks have" do
      expect(crew.run("[2500, 17_000, 66_000].flat_map { Repertoire.new(comm, _1).fill(0).make.wrong }")).to all(be_empty)
    end
  end

  it "replays a graph with its launches alone" do
    graph = "#{pair(100)}; @graph = C::Stream.new(device: comm.device).capture { |stream| [@a, @b].each { comm.all_reduce(_1, stream:) } }"
    expect(work(crew, graph, "@graph.replay.stream.synchronize")).to eq("eager" => 6)
  end

  it "streams an exchange in one launch a process, whenever its ends arrive together" do
    crew.run(pair(100))
    # Both wait for each other at once, so they need a core each.
    swap = "comm.exchange(@a, to: 1 - rank, into: @b, from: 1 - rank)"
    together = "comm.barrier; if rank < 2 then 2.times { #{swap} } end"
    expect((1..50).any? { work(crew, "nil", together) == { "message" => 4 } }).to be(true)
  end

  it "takes a copy for a lone send" do
    expect(work(crew, pair(100), "rank.zero? ? comm.send(@a, dest_rank: 1) : (comm.recv(@a, src_rank: 0) if rank == 1)")).not_to include("message")
  end

  it "gives back the slots and tables of destroyed graphs and communicators" do
    crew = crew_of(2)
    crew.run(<<~RUBY)
      stream, list = C::Stream.new(device: 2 * rank), Array.new(200) { foreign([0], device: 2 * rank) }
      Array.new(5) { open_communicator }.each do |one|
        stream.capture { one.all_reduce_many(list, stream:) }.replay.tap { stream.synchronize }.destroy!
        one.tap(&:barrier).destroy!
      end && nil
    RUBY
    eventually(within: 10) { crew.run("C.release_memory; C.memory_usage(2 * rank)[:reserved]").all?(0) }
    expect(crew.run("C.memory_usage(2 * rank)")).to all(eq(used: 0, reserved: 0))
  end

  it "asks about each tensor once a call in one process with several GPUs" do
    comm = communicator(4)
    lists = comm.devices.map { |device| Array.new(20) { Cuda::Tensor.new([1] * 10, device) } }
    comm.all_reduce_many(lists)
    expect(StandIn.logged { comm.all_reduce_many(lists) }.count("pointer query")).to be_between(1, 80)
    expect(values(lists).flatten.uniq).to eq([16])
  end

  context "with one GPU", Helpers::MODES[2].metadata do
    it "notices MPS" do
      crew = crew_of(3, env: { "STAND_IN_MPS" => "1" })
      expect([100, 17_000].map { work(crew, pair(_1), "comm.all_reduce(@a)") }).to eq([{ "eager" => 3 }, { "slots" => 3 }])
    end

    it "launches no kernel that waits when processes take turns" do
      calls = [100, 17_000].map { ["@all = Repertoire.new(comm, #{_1})", "@all.make"] } << [pair(100), exchange]
      expect(calls.flat_map { work(crew, *_1).keys }).not_to include("eager", "slots", "message")
    end

    it "refuses a capture when processes take turns" do
      expect(crew.try("#{pair(100)}; C::Stream.new(device: 0).capture { comm.all_reduce(@a, stream: _1) }; nil")).to all(have_raised("CaptureError"))
      expect(crew.run("roll_call")).to all(eq(6))
    end
  end
end
