# frozen_string_literal: true

RSpec.describe "Collectives on more than 64 ranks" do
  # The calls that go wrong, by algorithm and by whether the tensors are Buffers.
  def wrong_calls(algorithms, **options) = <<~RUBY.chomp
    #{algorithms}.product([true, false]).to_h { [[_1, _2], LargeWorld.new(comm, algorithm: _1, buffers: _2, **#{options}).wrong] }.reject { _2.empty? }
  RUBY

  def wrong_pairs = "[true, false].flat_map { LargeWorld.new(comm, buffers: _1).wrong([:all_to_all]) }"
  def opened(crew, local_ranks, **options) = crew.tap { _1.run("@comm = open_communicator(#{local_ranks}, timeout: 100, **#{options}); nil") }

  it "gets every call right in one process" do
    expect(opened(crew_of(1), 131).run("[#{wrong_calls(Helpers::ALGORITHMS)}, #{wrong_pairs}]")).to eq([[{}, []]])
  end

  it "gets every call right in processes of unequal ranks on one host" do
    expect(opened(crew_of(4), [1, 70, 9, 20]).run("[#{wrong_calls([:auto, *Helpers::PLANS])}, #{wrong_pairs}]")).to all(eq([{}, []]))
  end

  it "gets every call right on hosts whose ranks are not side by side", :hosts do
    crew = opened(crew_on([0, 1, 2, 0, 1, 3]), [9, 70, 1, 8, 5, 7])
    expect(crew.run("[#{wrong_calls([:auto, *Helpers::ALGORITHMS])}, #{wrong_pairs}]")).to all(eq([{}, []]))
  end

  { "one host" => [0, 0, 0, 0], "two hosts" => [0, 0, 1, 1] }.each do |name, hosts|
    it "gets random calls and groups right on #{name}", :hosts, :slow do
      crew = opened(crew_on(hosts), [1, 60, 9, 3])
      expect(crew.run("[40.times { Trial.new(comm, _1).run }, 8.times { GroupTrial.new(comm, _1).run }]")).to all(eq([40, 8]))
    end

    it "gets calls of many windows right on #{name}, also with every link proxied", :hosts, :slow do
      [{ "IGNIS_TILE_BYTES" => "512" }, { "IGNIS_ISOLATE" => "contexts" }].each do |env|
        crew = opened(crew_on(hosts, env:), 17)
        expect(crew.run("[#{wrong_calls(%i[direct ring], count: 100)}, #{wrong_pairs}]")).to all(eq([{}, []]))
      end
    end
  end

  { "one process" => [0], "8 processes on one host" => [0] * 8, "16 processes on 4 hosts" => [0, 1, 2, 3] * 4 }.each do |name, hosts|
    context "with 1,024 ranks in #{name}", :slow, hosts: hosts.uniq.size > 1 do
      let(:crew) { opened(crew_on(hosts), 1024 / hosts.size, reproducible: true) }

      it "gets every call right" do
        expect(crew.run(wrong_calls(%i[auto ring], count: 1))).to all(be_empty)
      end

      it "folds in rank order, rounds once, and averages integers exactly" do
        numbers = ->(dtype, &draw) { [dtype, Array.new(1024) { |rank| Random.new(rank).then { |random| Array.new(5) { draw.call(random) } } }] }
        cases = { sum: numbers.call(:float32) { [(_1.rand - 0.5) * (10**_1.rand(5))].pack("f").unpack1("f") },
                  avg: numbers.call(:int64) { (2**63) - 1 - _1.rand(1000) } }.to_a
        cases += [[:avg, numbers.call(:int8) { _1.rand(-128..20) }], [:sum, numbers.call(:bfloat16) { _1.rand(1..200).to_f }]]
        found = crew.run(<<~RUBY)
          #{cases}.map do |op, (dtype, rows)|
            tensors = comm.buffers(rows.values_at(*comm.local_ranks).map { _1 * 1024 }, dtype:)
            (comm.reduce_scatter(tensors, op:) + comm.all_reduce(tensors, op:)).map(&:to_binary).uniq.flat_map do |binary|
              C::Buffer.from_binary(binary, dtype:).to_a.each_slice(5).to_a
            end.uniq
          end
        RUBY
        expect(found).to all(eq(cases.map { |op, (dtype, rows)| [Reference.reduce(rows, dtype, op)] }))
      end
    end
  end

  it "keeps partial sums of narrow floats wide between hosts of more than 64 ranks", :hosts do
    expect(opened(crew_on([0, 1, 2]), 70).run(<<~RUBY)).to all(eq([[464]] * 2))
      [3, 20_000].map do |count|
        comm.all_reduce(comm.buffers(comm.local_ranks.map { [{ 0 => 256, 209 => 0 }.fetch(_1, 1)] * count }, dtype: :bfloat16)).flat_map(&:to_a).uniq
      end
    RUBY
  end

  it "finds sizes that disagree in every process, and goes on", :hosts do
    crew = opened(crew_on([0, 1, 1]), 30)
    expect(crew.try("comm.all_gather(comm.buffers([[1]] * 30), into: comm.buffers([[0] * (90 + (rank / 2))] * 30))"))
      .to all(have_raised("MismatchError", /360 bytes together, but rank 60's output has 364/))
    expect(crew.run("LargeWorld.new(comm).wrong([:all_gather_into])")).to all(be_empty)
  end

  it "explains a tree for small sizes and a ring for large ones", :hosts do
    crew = opened(crew_on([0, 1, 2, 3]), 32)
    found = crew.run("[1 << 10, 1 << 28].map { comm.explain(:all_reduce, bytes: _1).values_at(:algorithm, :transports) }")
    expect(found).to all(eq([[:tree, %i[host_memory ucx]], [:ring, %i[host_memory ucx]]]))
  end

  it "refuses to write a plan for them" do
    expect { C::Plan.define(:all_reduce, ranks: 65) { nil } }.to raise_error(C::PlanError, /ranks.* 1 to 64/)
  end

  context "with GPUs", gpus: 1 do
    let(:message) { /With GPUs, one node takes up to 64 ranks, but that of rank 0 has 66/ }

    it "refuses them in one process" do
      expect { C::Communicator.open(gpu_ids: [0] * 66) }.to raise_error(ArgumentError, message)
    end

    { "one host" => [0, 0], "one of two hosts" => [0, 0, 1] }.each do |name, hosts|
      it "refuses them on #{name}, in every process", :hosts do
        expect(crew_on(hosts, env: { "SPEC_GPUS" => "1" }).try("open_communicator(33)")).to all(have_raised("ArgumentError", message))
      end
    end

    [*Helpers::HOST_MODES.select { _1.gpus.positive? }, Helpers::SERVED_MODES.first].each do |mode|
      it "gets every call right between hosts, with #{mode.name}", :slow, **mode.metadata do
        expect(opened(crew_of(4), 17).run(<<~RUBY)).to all(be_empty)
          %i[auto direct].product([nil, C::Stream.new(device: comm.device)]).flat_map do |algorithm, stream|
            LargeWorld.new(comm, algorithm:, stream:).wrong(LargeWorld::CALLS + [:all_to_all])
          end
        RUBY
      end
    end
  end
end
