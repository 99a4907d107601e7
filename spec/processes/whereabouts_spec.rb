# frozen_string_literal: true

RSpec.describe "a call that times out" do
  Helpers::PROCESS_MODES.values_at(0, 2, 6).each do |mode|
    it "says where every rank is, on #{mode.name}", **mode.metadata do
      crew = crew_of(3)
      crew.run("reopen(timeout: 3); comm.barrier")
      expect(crew.try("roll_call", on: [0, 2]))
        .to all(have_raised("TimeoutError", /Last calls: ranks 0, 2: all_reduce #3; rank 1: barrier #2/, ranks: [1]))
    end
  end

  # The timeout is so short that a rank may really be late at times. Then too, both must name the same ones.
  it "blames the same ranks on two hosts that time out together", :slow, **Helpers::HOST_MODES.first.metadata do
    first, _absent, last = crew_of(3).run(<<~RUBY)
      Array.new(100) do
        part = comm.split(color: 0).tap(&:barrier)
        comm.barrier
        blamed = outcome { part.barrier(timeout: 0.02) }.ranks unless rank == 1
        comm.barrier
        part.destroy!
        blamed
      end
    RUBY
    expect(first).to eq(last).and include([1])
  end
end
