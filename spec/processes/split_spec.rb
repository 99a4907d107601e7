# frozen_string_literal: true

RSpec.describe "Communicator#split" do
  Helpers::PROCESS_MODES.each do |mode|
    it "groups by color and orders by key with #{mode.name}", mode.metadata do
      expect(standing_crew(3).run(<<~RUBY)).to eq([[1, 2, [[2], [0]], 6], [0, 1, [[1]], 6], [0, 2, [[2], [0]], 6]])
        part = comm.split(color: rank % 2, key: -rank)
        [part.rank, part.world_size, values(part.all_gather(buffer([rank]))), roll_call].tap { part.destroy! }
      RUBY
    end
  end

  it "leaves out a process with no color, and keeps local ranks together" do
    expect(standing_crew(3).run("open_communicator(2).split(color: rank == 1 ? nil : 5)&.local_ranks")).to eq([[0, 1], nil, [2, 3]])
  end

  it "gives a part that outlives the whole, and the loss of a process outside it" do
    crew = crew_of(3)
    crew.run("@part = comm.split(color: rank / 2); comm.destroy!; nil")
    crew.signal("KILL", 2)
    expect(crew.run("roll_call(@part.split(color: 0))", on: [0, 1])).to eq([3, 3])
    expect(crew.try("@part.destroy!; @part.initialize!", on: [0])).to all(have_raised("CommunicatorError", /split, shrink, grow or join/))
  end

  it "returns a communicator even if a faster process has already ended it" do
    expect(standing_crew(3).run(<<~RUBY)).to all(eq([[3], 6]))
      [Array.new(20) { comm.split(color: 0).shrink.shrink.tap { _1.abort! if rank.zero? }.size }.uniq, roll_call]
    RUBY
  end

  it "names a process that dies during a split by its rank in the whole" do
    12.times do |round|
      crew = crew_of(3).tap { _1.run("roll_call") }
      crew.start("loop { comm.split(color: 0, key: -rank).destroy! }")
      sleep(0.01 + (round * 0.001)).then { crew.signal("KILL", 2) }
      expect(crew.outcomes(of: [0, 1])).to all(have_raised("PeerLostError", ranks: [2]))
    end
  end

  it "works in one process, as do shrink and abort!" do
    comm = communicator(2)
    part = comm.split(color: 3).shrink
    comm.abort!
    expect { comm.barrier }.to raise_error(C::CommunicatorError, /aborted/)
    expect([values(part.all_reduce(part.buffers([[1], [2]]))), part.split(color: nil), comm.initialize!.ready?]).to eq([[[3], [3]], nil, true])
  end
end
