# frozen_string_literal: true

require_relative "rank/plan_trial"

gpus = [C.gpu_count, 2].max

# spec/stand_in_spec.rb runs these too.
RSpec.describe "A rank on every GPU", gpus: 2, mode: Helpers::Mode.new("every GPU", gpus) do
  let(:comm) { communicator(gpus) }
  # The stand-in has no caches to catch out, and is far slower.
  let(:rounds) { StandIn.active? ? 6 : 1000 }

  Helpers::ALGORITHMS.each do |algorithm|
    context "with #{algorithm}" do
      let(:algorithm) { algorithm }

      include_examples "every collective", gpus

      it "gives the reference's bits for integers under every op" do
        random = Random.new(7)
        binaries = Array.new(gpus) { Reference.pack(Reference.codes(:int32, random), :int32) }
        %i[sum prod min max].each do |op|
          tensors = binaries.zip(comm.devices).map { |binary, device| C::Buffer.from_binary(binary, dtype: :int32, device:) }
          expected = Reference.reduce(binaries.map { Reference.unpack(_1, :int32) }, :int32, op)
          expect(values(comm.all_reduce(tensors, op:, algorithm:))).to all(eq(expected))
        end
      end

      it "reduces on a stream of each GPU, and on one for all" do
        streams = comm.devices.map { C::Stream.new(device: _1) }
        tensors = comm.buffers(rows(gpus, 5001))
        comm.all_reduce(tensors, algorithm:, stream: streams)
        comm.all_reduce(tensors, algorithm:, stream: streams.last)
        expect(streams.last.synchronize && values(tensors)).to all(eq(sum_of(rows(gpus, 5001)).map { _1 * gpus }))
      end

      it "reduces more tensors at once than a launch has room to name" do
        lists = Array.new(40) { comm.buffers(rows(gpus, 3 * _1)) }.transpose
        expect(values(comm.all_reduce_many(lists, algorithm:))).to all(eq(Array.new(40) { sum_of(rows(gpus, 3 * _1)) }))
      end
    end
  end

  it_behaves_like "point-to-point calls"

  it "sends between every pair" do
    tensors = comm.buffers(rows(gpus, 9))
    comm.local_ranks.permutation(2) do |from, to|
      into = C::Buffer.zeros(9, device: comm.devices[to])
      comm.send(tensors[from], src_rank: from, dest_rank: to)
      comm.recv(into, src_rank: from, dst_rank: to)
      expect(into.to_a).to eq(numbers(from, 9))
    end
  end

  it "gets random calls right, also on another library's memory" do
    expect { [10 * rounds, 300].min.times { |seed| Trial.new(comm, seed, largest: 100_000).run } }.not_to raise_error
  end

  it "gets random calls by written plans right" do
    expect { [6 * rounds, 300].min.times { |seed| PlanTrial.new(comm, seed).run } }.not_to raise_error
  end

  it "gets random calls right with a process on each GPU" do
    count = [5 * rounds, 200].min
    expect(crew_of(gpus).run("#{count}.times { |seed| Trial.new(comm, seed, largest: 500_000).run }")).to all(eq(count))
  end

  # A flag that overtakes its data, or a stale line of a cache, leaves an earlier call's numbers in the scratch. Nothing
  # but the kernels' own flags keeps the calls of a burst apart.
  [*Helpers::ALGORITHMS, :packets].product([5, 3000, 70_001]).each do |name, size|
    it "keeps back-to-back all-reduces of #{size} changing values apart by #{name}" do
      algorithm = name == :packets ? Plans.all_pairs_packets(gpus) : name
      stream = C::Stream.new(device: comm.device)
      binary = ->(period) { (period.pack("l*") * ((size / period.size) + 1))[0, 4 * size] }
      (0...rounds).each_slice(50) do |burst|
        periods = burst.map { |round| rows(gpus, 37).map { |row| row.map { _1 + (1000 * round) } } }
        lists = periods.map { |all| all.zip(comm.devices).map { |row, device| C::Buffer.from_binary(binary[row], dtype: :int32, device:) } }
        lists.each { comm.all_reduce(_1, algorithm:, stream:) }
        stream.synchronize
        wrong = burst.zip(lists, periods).reject { |_, tensors, all| tensors.map(&:to_binary).all?(binary[sum_of(all)]) }
        expect(wrong.map(&:first)).to eq([])
        lists.flatten.each(&:free)
      end
    end
  end
end
