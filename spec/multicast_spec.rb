# frozen_string_literal: true

require_relative "rank/trial"

RSpec.describe "algorithm: :multicast" do
  def explained(comm, collective = :all_reduce, **options) = comm.explain(collective, bytes: 1 << 20, algorithm: :multicast, **options)

  def falls_back(reason) = include(algorithm: satisfy { _1 != :multicast }, no_multicast: reason)

  it "runs as :auto on the host, and says why" do
    comm = communicator(3)
    expect(values(comm.all_reduce(comm.buffers(rows(3, 99)), algorithm: :multicast))).to all(eq(sum_of(rows(3, 99))))
    expect(explained(comm)).to eq(comm.explain(:all_reduce, bytes: 1 << 20).merge(no_multicast: "some ranks are on the host"))
  end

  it "has no plan to show", :bad_input do
    expect { C::Plan.builtin(:all_reduce, :multicast, ranks: 4) }.to raise_error(C::PlanError, /built-in plans are :direct/)
  end

  context "with a host each", Helpers::HOST_MODES.first.metadata do
    it "keeps the precision of :auto" do
      expect(crew_of(3).run(<<~RUBY)).to all(match([[258], falls_back(/several nodes/)]))
        [comm.all_reduce(buffer([rank == 0 ? 256 : 1] * 30_000, dtype: :bfloat16), algorithm: :multicast).to_a.uniq,
         comm.explain(:all_reduce, bytes: 1 << 20, algorithm: :multicast)]
      RUBY
    end
  end

  context "with one GPU isolated by streams", Helpers::MODES[3].metadata do
    let(:refused) { falls_back(/driver does not offer|cuMulticast\w+ failed/) }

    it "falls back in one process, since the driver refuses a team of one GPU" do
      comm = communicator(3)
      expect(values(comm.all_reduce(comm.buffers(rows(3, 9000)), algorithm: :multicast))).to all(eq(sum_of(rows(3, 9000))))
      expect(explained(comm)).to refused
    end

    it "falls back between processes" do
      expect(crew_of(2).run(<<~RUBY)).to all(match([[3], refused]))
        [comm.all_reduce(foreign([rank + 1] * 9000), algorithm: :multicast).to_a.uniq, comm.explain(:all_reduce, bytes: 4, algorithm: :multicast)]
      RUBY
    end
  end

  context "with a GPU each behind an NVSwitch", Helpers::A_GPU_EACH.metadata do
    let(:comm) { communicator(4) }
    let(:crew) { standing_crew(3) }
    let(:taken) { "comm.explain(:all_reduce, bytes: 4, algorithm: :multicast)[:algorithm]" }

    before { explained(comm)[:no_multicast]&.then { skip "needs multicast, but #{_1}" } }

    it "gets random calls right in one process" do
      40.times { |seed| Trial.new(comm, seed, largest: 20_000, algorithms: [:multicast]).run }
      expect(explained(comm)).to include(algorithm: :multicast, transports: [:nvlink], predicted_us: be_positive)
    end

    it "gets random calls right between processes, among other calls and in tiny tiles" do
      expect(crew.run(<<~RUBY)).to all(eq(:multicast))
        @comm = with_env("IGNIS_TILE_BYTES" => "128") { open_communicator }
        60.times { |seed| Trial.new(comm, seed, largest: 70_000, algorithms: %i[multicast multicast multicast auto]).run }
        #{taken}
      RUBY
    end

    # The sums are exact in the accumulator, so their order does not matter, but not in a narrow float.
    def inputs(dtype, rank)
      return Array.new(301) { Reference.wrap((_1 + rank) * 0x9e37_79b9_7f4a_7c15, dtype) } if Reference::INTEGERS.include?(dtype)

      numbers(rank, 301).map { Reference::FLOATS[dtype].round((_1 - 40) * (rank.zero? ? 8.0 : 0.125)) }
    end

    Reference::DTYPES.each do |dtype|
      it "gives the bits of the reference for #{dtype}, with or without the switch" do
        given = Array.new(4) { inputs(dtype, _1) }
        scales = Reference::FLOATS.key?(dtype) ? [nil, 0.3] : [nil]
        Reference::OPS.product(scales).each do |op, scale|
          found = comm.all_reduce(comm.buffers(given, dtype:), op:, scale:, algorithm: :multicast)
          expect(values(found).map { Reference.exact(_1) }).to all(eq(Reference.exact(Reference.reduce(given, dtype, op, scale || 1.0))))
        end
      end
    end

    it "takes the switch only where that loses no precision" do
      folded = [*C::DTYPES, :complex64, :complex32, :bool].group_by do |dtype|
        Reference::OPS.select { explained(comm, dtype:, op: _1)[:algorithm] == :multicast }
      end
      expect(folded.except([])).to eq(%i[sum avg] => %i[float64 float32 bfloat16 complex64], [:sum] => %i[float16 complex32],
                                      %i[sum min max] => %i[int64 int32 uint64 uint32])
      expect(explained(communicator(3), dtype: :bfloat16, op: :avg)).to falls_back(/round a sum to bfloat16/)
      expect(explained(comm, :all_gather, dtype: :int8)).to include(algorithm: :multicast)
      expect(explained(comm, :all_to_all)).to falls_back(/one sender and one receiver/)
    end

    it "is excluded by reproducible: true, and by ranks that share a GPU or a process with some others" do
      reproducible = communicator(4, reproducible: true)
      given = [1e8, 1, -1e8, 1].map { [_1] * 3000 }
      expect(values(reproducible.all_reduce(reproducible.buffers(given), algorithm: :multicast)).flatten.uniq).to eq([1])
      expect([reproducible, communicator(5)].map { explained(_1) }).to match([falls_back(/reproducible: true/), falls_back(/share a GPU/)])
      expect(crew_of(2).run("open_communicator(2).explain(:broadcast, bytes: 4, algorithm: :multicast)")).to all(falls_back(/a process a rank/))
    end

    it "raises in all processes if only some ask for it" do
      expect(crew.try("comm.all_reduce(buffer([1]), algorithm: rank == 1 ? :auto : :multicast)"))
        .to all(have_raised("MismatchError", /by :multicast/))
    end

    it "is replayed by a graph in one process" do
      tensors = comm.buffers(rows(4, 3000))
      stream = C::Stream.new(device: 0)
      comm.all_reduce(tensors, algorithm: :multicast)
      graph = stream.capture { comm.all_reduce(tensors, algorithm: :multicast, stream:) }
      2.times { graph.replay }
      stream.synchronize
      expect(values(tensors)).to all(eq(sum_of(rows(4, 3000)).map { 16 * _1 }))
    end

    it "is replayed between processes, also if it was captured before the switch was set up" do
      expect(crew.run(<<~RUBY)).to all(eq([[162], :multicast]))
        stream, tensor = C::Stream.new(device: comm.device), foreign([rank + 1] * 17_000)
        sum = proc { comm.all_reduce(tensor, algorithm: :multicast, stream:) }
        early = stream.capture(&sum)
        sum.call
        late = stream.capture(&sum)
        [late, early, late].each(&:replay)
        stream.synchronize
        [tensor.to_a.uniq, #{taken}]
      RUBY
    end

    it "goes on after a shrink", :kills do
      crew = crew_of(3)
      sum = "comm.all_reduce(foreign([rank + 1] * 9000), algorithm: :multicast).to_a.uniq"
      crew.run(sum)
      crew.signal("KILL", 1)
      expect(crew.try(sum, on: [0, 2])).to all(have_raised("PeerLostError"))
      expect(crew.run("@comm = comm.shrink; [#{sum}, #{taken}]", on: [0, 2])).to all(eq([[4], :multicast]))
    end
  end
end
