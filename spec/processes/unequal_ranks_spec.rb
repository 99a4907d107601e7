# frozen_string_literal: true

RSpec.describe "Processes with unequal numbers of ranks" do
  [Helpers::MODES.first, Helpers::HOST_MODES[1], Helpers::A_GPU_EACH].each do |mode|
    context "with #{mode.name}", mode.metadata do
      let(:crew) { crew_of(3).tap { _1.run("@comm = open_communicator([2, 1, 3]); nil") } }
      let(:sum_of_ranks) { "->(group) { values(group.all_reduce(group.buffers(comm.local_ranks.zip))).flatten.uniq }" }

      it "numbers the ranks process by process" do
        expect(crew.run("[comm.rank, comm.world_size, comm.size, comm.local_ranks]")).to eq([[0, 3, 6, [0, 1]], [1, 3, 6, [2]], [2, 3, 6, [3, 4, 5]]])
      end

      it "gets large random calls right" do
        expect(crew.run("20.times { |seed| Trial.new(comm, seed, largest: #{mode.gpus.zero? ? 1_000_000 : 20_000}).run }")).to all(eq(20))
      end

      it "counts a plain value once for each rank, and takes an object from the root's process" do
        expect(crew.run(<<~RUBY)).to all(eq([13.0, 2.5, [0, 0, 1, 2, 2, 2], [0, 1, 2]]))
          [comm.all_reduce_value(rank + 1.0), comm.all_reduce_value(comm.local_ranks, op: :avg),
           Array.new(6) { comm.broadcast_object(rank, root: _1) }, comm.all_gather_object(rank)]
        RUBY
      end

      it "shares a dataset equally among the ranks" do
        shares = crew.run("comm.local_ranks.map { C::Sampler.new(12, comm, rank: _1, shuffle: false).indices(0) }.tap { comm.barrier }")
        expect(shares.flatten(1)).to eq(Array.new(6) { [_1, _1 + 6] })
      end

      it "notices Samplers that are given the process's number for a rank" do
        expect(crew.try("comm.local_ranks.each { C::Sampler.new(12, comm, rank: comm.rank).indices(0) }; comm.barrier"))
          .to all(have_raised("MismatchError", /only the shares \[0, 1, 2\]/))
      end

      it "splits them" do
        found = crew.run("comm.split(color: rank / 2, key: -rank).then { [_1.size, _1.local_ranks, #{sum_of_ranks}.call(_1)] }")
        expect(found).to eq([[3, [1, 2], [3]], [3, [0], [3]], [3, [0, 1, 2], [12]]])
      end

      it "names all the ranks of a process that is lost, and shrinks" do
        crew.run("comm.barrier; comm.abort! if rank == 0")
        expect(crew.try("comm.barrier", on: [1, 2])).to all(have_raised("PeerLostError", /ranks 0, 1, whose process/))
        expect(crew.run("comm.shrink.then { [_1.local_ranks, #{sum_of_ranks}.call(_1)] }", on: [1, 2])).to eq([[[0], [14]], [[1, 2, 3], [14]]])
      end
    end
  end

  it "refuses more than 1,024 in all, in every process" do
    expect(crew_of(2).try("open_communicator([1020, 5])")).to all(have_raised("ArgumentError", /up to 1024 ranks.* have 1025/))
  end

  it "has a healer drop a process by any of its ranks, and take it back" do
    crew = crew_of(3)
    crew.run("@comm = C::Communicator.new(host_ranks: [2, 1, 3][rank], rank:, world_size: 3); @healer = C::CommunicatorHealer.new(comm); nil")
    expect(crew.run("comm.initialize!; [@healer.heal!([1]), @healer.active_devices]")).to eq([false, true, true].map { [_1, [2, 3, 4, 5]] })
    expect(crew.run("[@healer.recover!(0), comm.all_reduce_value(1)]")).to all(eq([true, 6]))
    expect(crew.run("[@healer.heal!([4]), @healer.active_devices]")).to eq([true, true, false].map { [_1, [0, 1, 2]] })
  end
end
