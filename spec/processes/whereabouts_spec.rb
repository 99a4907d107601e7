# frozen_string_literal: true

RSpec.describe "a call that times out" do
  Helpers::PROCESS_MODES.values_at(0, 2, 6).each do |mode|
    it "says where every rank is, on #{mode.name}", **mode.metadata do
      crew = crew_of(3)
      crew.run("open_communicator.destroy!; @comm = open_communicator(timeout: 3); roll_call; comm.barrier")
      expect(crew.try("roll_call", on: [0, 2]))
        .to all(have_raised("TimeoutError", /Last calls: ranks 0, 2: all_reduce #3; rank 1: barrier #2/, ranks: [1]))
    end
  end
end
