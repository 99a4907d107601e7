# frozen_string_literal: true

RSpec.describe "A process that is stopped for a while", :slow do
  it "is not taken for a silent link when it resumes in a long transfer", :hosts do
    crew = crew_on([0, 1], env: { "IGNIS_LINK_TIMEOUT" => "2" })
    crew.run("roll_call; @out = C::Buffer.zeros(1 << 23, dtype: :int32).fill(rank); @into = @out.dup; nil")
    crew.start("30.times { comm.exchange(@out, to: 1 - rank, into: @into, from: 1 - rank) }; distinct(@into)")
    sleep(0.05).then { crew.signal("STOP", 1) }
    sleep(3).then { crew.signal("CONT", 1) }
    expect(crew.outcomes).to eq([[1], [0]])
  end

  [Helpers::MODES.first, Helpers::HOST_MODES.first, Helpers::A_GPU_EACH].each do |mode|
    it "does not count that time towards its timeout, with #{mode.name}", mode.metadata do
      crew = crew_of(2)
      crew.run("reopen(timeout: 2)")
      crew.start_waiting("roll_call", on: [0])
      crew.signal("STOP", 0)
      sleep(2.2).then { crew.signal("CONT", 0) }
      sleep(0.2).then { crew.start("roll_call", on: [1]) }
      expect(crew.outcomes).to eq([3, 3])
    end
  end
end
