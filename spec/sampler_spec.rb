# frozen_string_literal: true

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
    expect(shares(5, 2, shuffle: false, epoch: 3)).to eq([[0, 2, 4], [1, 3, 0]])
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

  it "refuses bad arguments", :bad_input do
    comm = communicator(1)
    { [-1, comm] => /size must be/, [1.5, comm] => /size must be/, [nil, comm] => /dataset with a size/, [4, nil] => /Communicator/,
      [4, communicator(2)] => /rank: must say/ }.each do |arguments, message|
      expect { described_class.new(*arguments) }.to raise_error(ArgumentError, message)
    end
    expect { described_class.new(4, comm).indices(nil) }.to raise_error(ArgumentError, /epoch/)
    expect { described_class.new(4, comm).batches(0, 0) }.to raise_error(ArgumentError, /batch_size/)
  end
end
