# frozen_string_literal: true

require "delegate"
require "pathname"

RSpec.describe C::Sampler do
  def samplers(count, ranks, **options)
    comm = communicator(ranks)
    Array.new(ranks) { described_class.new(count, comm, rank: _1, **options) }
  end

  def shares(*arguments, epoch: 0, **options) = samplers(*arguments, **options).map { _1.indices(epoch) }

  [0, 1, 3, 12, 103].product([1, 4, 7]).each do |count, ranks|
    it "shares #{count} indices equally among #{ranks} ranks" do
      filled = shares(count, ranks)
      expect(filled.map(&:size)).to all(eq(count.fdiv(ranks).ceil))
      expect(filled.flatten.uniq.sort).to eq([*0...count])
      dropped = shares(count, ranks, drop_last: true)
      expect([dropped.map(&:size).uniq, dropped.flatten.uniq.size]).to eq([[count / ranks], count - (count % ranks)])
    end
  end

  it "reshuffles with the epoch and the seed, and with nothing else" do
    orders = [0, 1].product([0, 1]).map { |seed, epoch| shares(50, 2, seed:, epoch:) }
    expect([orders.uniq.size, orders.first]).to eq([4, shares(50, 2)])
    expect(shares(5, 2, shuffle: false, epoch: 3)).to eq([[0, 2, 4], [1, 3]])
  end

  it "pads when it shuffles, unless pad: says otherwise" do
    expect(shares(5, 2, shuffle: false, pad: true)).to eq([[0, 2, 4], [1, 3, 0]])
    expect(shares(5, 2, pad: false).flatten).to contain_exactly(0, 1, 2, 3, 4)
    expect(shares(5, 2, shuffle: false, drop_last: true)).to eq([[0, 2], [1, 3]])
  end

  it "gives each row once without shuffling, in as many batches on every rank that has the rows for them" do
    [1, 2, 4, 7].each do |ranks|
      comm = communicator(ranks)
      [*0..30].product([1, 2, 3, 5]) do |count, batch_size|
        all = Array.new(ranks) { described_class.new(count, comm, rank: _1, shuffle: false) }
        batches = all.map { _1.batches(0, batch_size) }
        sizes = batches.map { _1.flatten.size }
        most = sizes.max.fdiv(batch_size).ceil
        expect([batches.flatten.sort, all.map(&:size), sizes.max - sizes.min]).to match([[*0...count], sizes, be <= 1])
        expect(batches.map(&:size)).to eq(sizes.map { [_1, most].min })
        expect(batches.flatten(1).map(&:size)).to all(be_between(1, batch_size))
      end
    end
  end

  it "resumes an epoch on another number of ranks" do
    seen = samplers(50, 4, pad: false).flat_map { _1.batches(3, 2).first(2) }.flatten
    rest = samplers(50, 3, pad: false).flat_map { _1.batches(3, 5, skip: seen.size) }.flatten
    expect((seen + rest).sort).to eq([*0...50])
    expect(samplers(50, 3).map { _1.batches(3, 5, skip: 60) }).to all(eq([]))
  end

  it "follows its rank through healing in one process" do
    healer = C::CommunicatorHealer.new(comm = communicator(4))
    all = Array.new(4) { described_class.new(6, comm, rank: _1, shuffle: false) }
    healer.heal!([1])
    expect(all.values_at(0, 2, 3).map { _1.indices(0) }).to eq([[0, 3], [1, 4], [2, 5]])
    expect { all[1].indices(0) }.to raise_error(C::CommunicatorError, /for rank 1, which the communicator has dropped/)
    healer.recover!(1)
    expect(all.map { _1.indices(0) }).to eq([[0, 4], [1, 5], [2], [3]])
  end

  it "follows its communicator through heal!, recover! and shrink" do
    crew = crew_of(3)
    crew.run("@healer = C::CommunicatorHealer.new(comm); @sampler = C::Sampler.new(6, comm, shuffle: false, rank:); @healer.heal!([0])")
    expect(crew.run("[@sampler.size, @sampler.indices(0)]", on: [1, 2])).to eq([[3, [0, 2, 4]], [3, [1, 3, 5]]])
    expect(crew.run("@healer.recover!(0) && @sampler.indices(0)")).to eq([[0, 3], [1, 4], [2, 5]])
    crew.run("comm.abort!", on: [1])
    expect(crew.run("@comm = comm.shrink.shrink; @sampler.indices(0)", on: [0, 2])).to eq([[0, 2, 4], [1, 3, 5]])
  end

  it "has the next collective raise if those of one process's ranks disagree" do
    comm = communicator(2)
    tensors = comm.buffers([[1], [2]])
    [10, 11].each_with_index { |count, rank| described_class.new(count, comm, rank:) }
    expect { comm.all_reduce(tensors) }.to raise_error(C::MismatchError, /Rank 0 has a Sampler of 10 rows.*rank 1 has a Sampler of 11 rows/)
    expect(values(comm.all_reduce(tensors))).to eq([[3], [3]])
  end

  [Helpers::MODES.first, Helpers::HOST_MODES[1], Helpers::A_GPU_EACH].each do |mode|
    context "with processes on #{mode.name}", mode.metadata do
      let(:crew) { standing_crew(4).tap { _1.run("@one = buffer([1]); 3.times { comm.all_reduce(@one, op: :max) }") } }

      it "has every kind of collective raise after Samplers disagree, and changes nothing" do
        ["comm.all_reduce(@one, op: :max)", "comm.all_reduce(@one)", "comm.all_reduce(@one, async: true).wait", "comm.barrier",
         "comm.all_gather(@one)", "comm.all_reduce_value(1)", "comm.split(color: 0)"].each do |call|
          expect(crew.try("C::Sampler.new(rank == 3 ? 11 : 10, comm); #{call}"))
            .to all(have_raised("MismatchError", /Rank 0 has a Sampler of 10 rows.*rank 3 has a Sampler of 11 rows/))
        end
        expect(crew.run("[@one.to_a, roll_call]")).to all(eq([[1], 10]))
      end

      it "notices any setting that decides the shares, and the epoch" do
        ["(10, comm, seed: rank)", "(10, comm, shuffle: rank.odd?)", "(10, comm, drop_last: rank.odd?)", "(10, comm, pad: rank.odd?)",
         "(10, comm).batches(rank / 3, 2)", "(10, comm, shuffle: false).indices(0, skip: rank)",
         "(10, comm).batches(0, 2 + rank)", "(10, comm, rank: 0).indices(0)"].each do |rest|
          expect(crew.try("C::Sampler.new(50, comm); C::Sampler.new#{rest}; roll_call")).to all(have_raised("MismatchError", /10 rows/))
        end
      end

      it "notices ranks that resume at different epochs, though all have looked at the first" do
        resume = "sampler = C::Sampler.new(10, comm); sampler.batches(0, 2).size; sampler.batches(rank / 3, 2); roll_call"
        expect(crew.try(resume)).to all(have_raised("MismatchError", /epoch 0.*epoch 1/))
      end

      it "notices however many Samplers and epochs come first" do
        epochs = "shared = C::Sampler.new(9, comm); 1500.times { shared.indices(_1) }"
        samplers = "1500.times { C::Sampler.new(9, comm, seed: _1) }"
        { "#{epochs}; C::Sampler.new(10 + rank, comm)" => /10 rows/, "#{epochs}; shared.indices(2000 + (rank / 3))" => /Ranks 2 and 3 .* later ones/,
          "#{samplers}; C::Sampler.new(10 + rank, comm)" => /later ones/,
          "#{epochs}; C::Sampler.new(10, comm, rank: 0).indices(0)" => /later ones/ }.each do |code, message|
          expect(crew.try("#{code}; roll_call")).to all(have_raised("MismatchError", message))
        end
        expect(crew.run("#{epochs}; #{samplers}; roll_call")).to all(eq(10))
      end

      it "lets the ranks take each other's shares, but not the same one" do
        take = ->(shares) { crew.try("C::Sampler.new(10, comm, rank: #{shares}[rank]).indices(0); roll_call") }
        [[3, 1, 2, 0], [1, 2, 3, 0]].each { expect(take.call(_1)).to all(eq(10)) }
        { [1, 0, 0, 0] => "[0, 1]", [1, 2, 1, 2] => "[1, 2]", [0, 1, 2, 2] => "[0, 1, 2]" }.each do |shares, taken|
          expect(take.call(shares)).to all(have_raised("MismatchError", /10 rows.* only the shares #{Regexp.escape(taken)}.* Leave rank: out/))
        end
      end

      it "notices a share that all take beside a right Sampler, but lets all ask for its size" do
        expect(crew.try("C::Sampler.new(10, comm); C::Sampler.new(10, comm, rank: 0).indices(0); roll_call")).to all(have_raised("MismatchError"))
        expect(crew.run("[C::Sampler.new(10, comm, rank: 0).size, roll_call]")).to all(eq([3, 10]))
      end

      it "lets every rank look at the others' shares" do
        expect(crew.run("4.times { C::Sampler.new(10, comm, rank: _1).batches(0, 2) }; roll_call")).to all(eq(10))
      end

      it "still notices after a collective that was refused" do
        crew.try("C::Sampler.new(10 + rank, comm); comm.all_reduce(@one, op: rank.zero? ? :none : :sum)")
        expect(crew.try("roll_call")).to all(have_raised("MismatchError", /Sampler/))
      end

      it "lets one rank have a Sampler that the others lack" do
        expect(crew.run(<<~RUBY)).to all(eq([10, 10, [1.0], 10]))
          alone = ->(count) { C::Sampler.new(count, comm).indices(0) if rank == 2 }
          [alone.call(7).then { roll_call },
           alone.call(8).then { C::Sampler.new(9, comm).then { |shared| 300.times { shared.indices(_1) } } && roll_call },
           alone.call(9).then { comm.all_reduce(@one, op: :max).to_a },
           C::Sampler.new(9, comm, shuffle: false, seed: rank).indices(rank).then { roll_call }]
        RUBY
      end

      it "waits for no earlier call, and leaves those to succeed" do
        code = "@works = Array.new(2) { comm.barrier(async: true) }; C::Sampler.new(10 + rank, comm).size"
        [[0, 1], [2, 3]].each { crew.run(code, on: _1) }
        crew.run("@works.each(&:wait); nil")
        expect(crew.try("roll_call")).to all(have_raised("MismatchError", /Sampler/))
      end
    end
  end

  it "makes batches that together are one rank's" do
    together = samplers(40, 4).map { _1.batches(2, 3) }.transpose.map { _1.flatten.sort }
    expect(together).to eq(samplers(40, 1).first.batches(2, 12).map(&:sort))
  end

  it "gives each process its own share" do
    expect(standing_crew(3).run("C::Sampler.new([*1..30], comm, seed: 5).indices(1)")).to eq(shares(30, 3, seed: 5, epoch: 1))
  end

  it "counts a tensor's rows" do
    expect(described_class.new(duck(shape: [6, 5], size: 30), communicator(1)).size).to eq(6)
  end

  it "refuses a dataset whose size is not its number of rows", :bad_input do
    comm = communicator(1)
    pair = Struct.new(:inputs, :labels)
    { { inputs: [1, 2, 3], labels: [4, 5, 6] } => /Hash counts its keys/, pair.new([1], [2]) => /counts its members/,
      SimpleDelegator.new({ inputs: [1] }) => /Hash counts its keys/,
      "rows.csv" => /String counts its characters/, Pathname(__FILE__) => /Pathname counts its bytes/ }.each do |dataset, message|
      expect { described_class.new(dataset, comm) }.to raise_error(ArgumentError, message)
    end
    sized = Class.new(pair) { def size = inputs.size }.new([1, 2, 3])
    expect([sized, { 1 => :b, 0 => :a }].map { described_class.new(_1, comm).size }).to eq([3, 2])
  end

  it "refuses bad arguments", :bad_input do
    comm = communicator(1)
    { [-1, comm] => /size must be/, [1.5, comm] => /size must be/, [nil, comm] => /dataset with a size/, [4, nil] => /Communicator/,
      [4, communicator(2)] => /rank: must say/ }.each do |arguments, message|
      expect { described_class.new(*arguments) }.to raise_error(ArgumentError, message)
    end
    expect { described_class.new(4, comm, pad: true, drop_last: true) }.to raise_error(ArgumentError, /Give one/)
    expect { described_class.new(4, comm).indices(nil) }.to raise_error(ArgumentError, /epoch/)
    expect { described_class.new(4, comm).batches(0, 0) }.to raise_error(ArgumentError, /batch_size/)
  end
end
