# frozen_string_literal: true

RSpec.describe "Collectives across hosts", :hosts do
  [[0, 1, 2, 3, 4], [0, 1, 1, 2, 0, 0, 3]].each do |hosts|
    it "gets random calls right with processes on the hosts #{hosts}", :slow do
      expect(crew_on(hosts).run("120.times { Trial.new(comm, _1, largest: 200_000).run }")).to all(eq(120))
    end
  end

  it "gets random calls right with every tensor staged", :slow do
    expect(crew_on([0, 0, 1], env: { "IGNIS_ISOLATE" => "contexts" }).run("80.times { Trial.new(comm, _1, largest: 900_000).run }")).to all(eq(80))
  end

  it "starts 64 processes as 16 hosts, which reduce correctly over few connections", :slow do
    crew = crew_on(Array.new(64) { _1 / 4 })
    results = crew.run(<<~RUBY)
      @comm = open_communicator(timeout: 100)
      sums = [1, 5000, 1 << 20].map { |count| comm.all_reduce(C::Buffer.zeros(count).fill(rank + 1)).to_binary == [2080].pack("f") * count }
      [sums, Dir["/proc/self/fd/*"].count { File.symlink?(_1) && File.readlink(_1).start_with?("socket") }]
    RUBY
    expect(results).to all(match([[true] * 3, be < 40]))
    crew.signal("KILL", 0)
    expect(crew.run("outcome { roll_call }.ranks + [roll_call(comm.shrink)]", on: [*1...64])).to all(eq([0, 2079]))
  end

  Helpers::HOST_MODES.each do |mode|
    context "with #{mode.name}", mode.metadata do
      let(:crew) { standing_crew(3) }

      it "gives the same bits as one host under reproducible: true, and the same on every rank without" do
        found = crew.run(<<~RUBY)
          numbers = ->(rank) { Random.new(rank).then { |random| Array.new(30_011) { (random.rand - 0.5) * (10**random.rand(5)) } } }
          alone = C::Communicator.open(host_ranks: 6) { _1.all_reduce(_1.buffers(Array.new(6, &numbers))).first.to_binary }
          [true, false].map do |reproducible|
            @comm = open_communicator(2, reproducible:)
            results = comm.all_reduce(comm.buffers(comm.local_ranks.map(&numbers))).map(&:to_binary).tap { comm.destroy! }
            [results.uniq == [alone], results.map(&:sum)]
          end
        RUBY
        expect([found.map { _1.first.first }, found.flat_map { _1.last.last }.uniq.size]).to eq([[true] * 3, 1])
      end

      it "accumulates wide under :auto, and averages and scales once" do
        expect(crew.run(<<~RUBY)).to all(eq([[258], [60_000], [100], [2], [3]]))
          [[[256, 1, 1], :bfloat16, {}], [[60_000] * 3, :float16, { op: :avg }], [[100] * 3, :int8, { op: :avg }],
           [[1, 2, 3], :float32, { op: :avg }], [[1, 2, 3], :float64, { scale: 0.5 }]].map do |numbers, dtype, options|
            comm.all_reduce(buffer([numbers[rank]] * 70_001, dtype:), **options).to_a.uniq
          end
        RUBY
      end

      it "rounds narrow floats only once on their way through a tree or a ring", :memcheck do
        cases = %i[float16 bfloat16 float8_e4m3 float8_e5m2].product(%i[sum avg prod], [1.0, -0.75])
        # Their sums and products are exact in float32, in any order.
        rows = Array.new(6) { |rank| Random.new(rank).then { |random| Array.new(67) { [0.25, 0.75, 1.0, -1.5, 3.0, 7.0, -0.0].sample(random:) } } }
        found = crew.run(<<~RUBY)
          @comm = open_communicator(2)
          #{cases}.product([150, 9000]).map do |(dtype, op, scale), copies|
            tensors = comm.buffers(#{rows}.values_at(*comm.local_ranks), dtype:).map { C::Buffer.from_binary(_1.to_binary * copies, dtype:, device: comm.device) }
            shard = comm.reduce_scatter(tensors, op:, scale:).last.slice(67, 67).to_a
            result = comm.all_reduce(tensors, op:, scale:).last
            [Reference.exact(shard), Reference.exact(result.slice(0, 67).to_a), result.to_binary == result.slice(0, 67).to_binary * copies]
          end
        RUBY
        expected = cases.map { |dtype, op, scale| Reference.exact(Reference.reduce(rows, dtype, op, scale)) }
        expect(found).to all(eq(expected.flat_map { [[_1, _1, true]] * 2 }))
      end

      it "reduces every dtype by every algorithm" do
        expect(crew.run(<<~RUBY).flatten.uniq).to eq([6])
          Reference::DTYPES.product(C::ALGORITHMS).map { |dtype, algorithm| comm.all_reduce(buffer([rank + 1] * 9001, dtype:), algorithm:).to_a.uniq.map(&:to_i) }
        RUBY
      end

      it "explains a tree for small sizes and a ring for large ones, and names UCX and its transports" do
        small, large = crew.run("[1 << 10, 1 << 26].map { comm.explain(:all_reduce, bytes: _1) }").last
        expect([small[:algorithm], large[:algorithm], small[:predicted_us] < large[:predicted_us]]).to eq([:tree, :ring, true])
        transport = SoftRoce.present? ? SoftRoce::TRANSPORT : "tcp/lo"
        expect(large[:ucx]).to match(version: /\A1\.\d+\.\d+\z/, transports: include(transport), gpu_direct: !mode.gpu_direct.nil?,
                                     gpu_direct_on_streams: false, encrypted: mode.gpu_direct ? :nothing : Crew::ENCRYPTED)
      end

      it "refuses a DistributedBuffer in every process, for want of fabric handles, and goes on" do
        %i[gpu host].each do |location|
          outcomes = crew.try("C::DistributedBuffer.new(1 << 20, env: C::DistributedEnv.new(comm), location: :#{location})")
          expect(outcomes).to all(have_raised("TransportError", /across nodes needs fabric handles.*IMEX/))
        end
        expect(crew.run("roll_call")).to all(eq(6))
      end
    end
  end

  it "mixes processes on a GPU with processes on the host", gpus: 1 do
    expect(crew_on([0, 0, 1]).run(<<~RUBY)).to all(eq(6))
      [0, 2].each do |on_host|
        @comm = C::Communicator.from_env(device: rank == on_host ? :cpu : 0)
        25.times { Trial.new(comm, _1, largest: 900_000).run }
      end
      roll_call
    RUBY
  end

  it "predicts the time that a GPU's tensor takes through the host", gpus: 1 do
    on_host, on_gpu = crew_on([0, 1], env: { "IGNIS_GPU_DIRECT" => "off" }).run(<<~RUBY).first
      [:cpu, 0].map { |device| C::Communicator.from_env(device:) { _1.explain(:all_reduce, bytes: 1 << 26)[:predicted_us] } }
    RUBY
    # 64 MiB down and up again, at the 8 GB/s of PCIe 3 x8 or the 64 GB/s of PCIe 5 x16.
    expect(on_gpu - on_host).to be_between((2 << 26) / 64_000, (2 << 26) / 8000)
  end

  it "splits into parts within a host and parts across hosts" do
    expect(crew_on([0, 0, 1, 1]).run(<<~RUBY)).to eq([[3, 4], [3, 6], [7, 4], [7, 6]].map { _1.zip([true, false]) })
      [rank / 2, rank % 2].map { comm.split(color: _1) }.map { [roll_call(_1), C::DistributedEnv.new(_1).single_host?] }
    RUBY
  end

  it "gathers Strings of any length" do
    expect(crew_on([0, 1, 0]).run("C::DistributedEnv.new(comm).all_gather(rank.to_s * rank * 1_500_000).map { [_1.size, _1.squeeze] }"))
      .to all(eq([[0, ""], [1_500_000, "1"], [3_000_000, "2"]]))
  end

  it "holds a sender back while too much lies at its receiver" do
    crew = crew_on([0, 1]).tap { _1.run("roll_call; @t = C::Buffer.zeros(25 << 20); nil") }
    crew.start("Array.new(4) { comm.send(@t.fill(_1), dest_rank: 1) || now }", on: [0])
    started, found = crew.run("sleep 1.5; [now, Array.new(4) { comm.recv(@t, src_rank: 0).slice(999, 1).to_a }]", on: [1]).first
    expect([found, crew.outcomes(of: [0]).first.last > started]).to eq([[[0], [1], [2], [3]], true])
  end
end
