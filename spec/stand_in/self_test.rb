# frozen_string_literal: true

# Run by spec/stand_in_spec.rb. The probe of a link passes with every fault here, which spec/stand_in/src/faults.rs describes.
RSpec.describe "The self-test at a communicator's start", mode: Helpers::A_GPU_EACH do
  # Whether sums as packets, as tiles and by a plan are right; then the transports, and why some links are not used.
  let(:outcome) { <<~RUBY }
    sums = [[100, :auto], [30_000, :auto], [30_000, :ring]].flat_map do |count, algorithm|
      tensors = comm.buffers(comm.local_ranks.map { [_1 + 1] * count })
      values(comm.all_reduce(tensors, algorithm:)).flatten.uniq
    end
    [sums.uniq == [(1..comm.size).sum], *comm.explain(:all_reduce, bytes: 8, algorithm: :direct).values_at(:transports, :failed_tests)]
  RUBY

  def faulty(processes, fault, **env) = crew_of(processes, env: { "STAND_IN_FAULT" => fault, **env })
  def kernels(&) = StandIn.logged(&).filter_map { _1[/\Alaunch kernel=(eager|slots|plan)/, 1] }.tally

  it "runs packets and tiles through slots once a process, and not again for a split or a new start" do
    crew = crew_of(4)
    expect(kernels { crew.run("comm; nil") }).to eq("eager" => 4 * 3, "slots" => 4 * 2, "plan" => 4 * 2)
    expect(kernels { crew.run("comm.split(color: rank % 2).destroy!; comm.destroy!; comm.initialize!; nil") }).to eq({})
    expect(crew.run(outcome)).to all(eq([true, [:nvlink], nil]))
  end

  it "runs in all processes if one has links that it has not tested, or asks for it" do
    crew = crew_of(3)
    crew.run("C::Communicator.open(gpu_ids: [rank], rank:, world_size: 2).destroy!; nil", on: [0, 1])
    expect(kernels { crew.run("@comm = C::Communicator.open(gpu_ids: [rank], rank:, world_size: 3); nil") }).to include("eager" => 9)
    again = "with_env('IGNIS_SELF_TEST' => ('on' if rank == 2)) { comm.destroy!; comm.initialize!; nil }"
    expect(kernels { crew.run(again) }).to include("eager" => 9)
  end

  it "is all that stands between a fault and a wrong sum" do
    expect(faulty(2, "far_writes 0 2", "IGNIS_SELF_TEST" => "off").run(outcome)).to all(eq([false, [:nvlink], nil]))
  end

  {
    "far_writes 1 2" => /as tiles through slots got \d+ of \d+ numbers wrong/,
    "flaky_reads 2 1" => /on the peers' Buffers got \d+ of/,
    "flaky_writes 1 2" => /as packets through slots did not end/,
    "flags 2 1" => /as packets through slots did not end/
  }.each do |fault, cause|
    it "stages just the link with #{fault} between processes, also in later communicators" do
      crew = faulty(4, fault)
      fallback = [true, %i[nvlink host_staged], [match(/\Apeer access is not used between ranks 1-2, because an all-reduce #{cause}/)]]
      expect(crew.run("@comm = open_communicator(timeout: 600); #{outcome}")).to all(match(fallback))
      expect(crew.run("@comm = comm.split(color: 0, key: -rank); #{outcome}")).to all(match(fallback))
    end
  end

  { "flaky_reads 3 1" => /of a long tensor got/, "far_writes 3 1" => /of a long tensor got/,
    "flags 1 3" => /of a short tensor did not end/ }.each do |fault, cause|
    it "stages just the link with #{fault} within a process" do
      expect(faulty(1, fault).run("@comm = open_communicator(4, timeout: 600); #{outcome}"))
        .to match([[true, %i[nvlink host_staged], [match(/between ranks 1-3, because an all-reduce #{cause}/)]]])
    end
  end

  it "stages between two processes of two GPUs each" do
    expect(faulty(2, "flaky_reads 0 3").run("@comm = open_communicator(2); #{outcome}"))
      .to all(match([true, %i[nvlink host_staged], [/between ranks 0-2, 0-3, 1-2, 1-3, because/]]))
  end

  it "stages every link if all are faulty" do
    expect(faulty(3, "far_writes all peers").run(outcome)).to all(match([true, [:host_staged], all(match(/peer access is not used/))]))
  end

  it "raises in every process if staging fails too" do
    error = have_raised("TransportError", /failed its self-test.*on rank \d, an all-reduce .*ignis-collective check/)
    expect(faulty(2, "flaky_reads 2 all").try("comm")).to all(error).and satisfy { _1.map(&:message).uniq.one? }
    expect(faulty(1, "flaky_reads 0 all").try("C::Communicator.open(gpu_ids: [0, 0])")).to all(error)
  end

  it "blames no link if the timeout is too short to tell it from a slow one" do
    crew = faulty(1, "flags 0 1")
    expect(crew.try("C::Communicator.open(gpu_ids: [0, 1], timeout: 0.4)")).to all(have_raised("TimeoutError", /self-test.*Raise timeout:/))
    expect(crew.run("C::Topology::Detector.new.matrix.full_p2p_mesh?")).to eq([true])
  end

  it "keeps GPU memory from UCX if calls on it are wrong", mode: Helpers::SERVED_MODES.first do
    code = "[comm.explain(:all_reduce, bytes: 8), distinct(comm.all_reduce(buffer([1] * 30_000, dtype: :int32)))]"
    expect(faulty(4, "flaky_reads 3 all").run(code))
      .to all(match([include(ucx: include(gpu_direct: false), failed_tests: [/\AUCX is not given GPU memory, because an all-reduce/]), [4]]))
  end

  it "names a process that dies while the others wait for a flag" do
    log = ENV.fetch("STAND_IN_LOG")
    before = File.size?(log) || 0
    crew = faulty(3, "flags 0 1").tap { _1.start("comm") }
    eventually { File.exist?(log) && File.binread(log, nil, before).match?(/^launch kernel=eager/) }
    crew.signal("KILL", 2)
    expect(crew.outcomes(of: [0, 1])).to all(have_raised("PeerLostError", ranks: [2]))
  end

  it "falls back in libnccl.so.2's start, or fails it" do
    play = ->(fault, scenario) { NcclProgram.run(scenario, ranks: 4, gpus: 4, env: { "STAND_IN_FAULT" => fault, "IGNIS_LOG" => "info" }) }
    ["far_writes 0 1", "flags 0 1"].each do |fault|
      expect(play.call(fault, :every_collective)).to match([/rank 3 is done/, /rank 3: peer access is not used between ranks 0-1,/, be_success])
    end
    expect(play.call("flaky_reads 0 all", :every_collective)).to match(["", /failed its self-test/, have_attributes(success?: false)])
  end
end
