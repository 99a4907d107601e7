# frozen_string_literal: true

RSpec.describe "A barrier's own timeout" do
  [*Helpers::MODES.values_at(0, 2), Helpers::HOST_MODES.first].each do |mode|
    context "with #{mode.name}", mode.metadata do
      let(:crew) { standing_crew(2) }

      it "outlasts the communicator's, for that call alone", :slow do
        crew.run("reopen(timeout: 2)")
        expect(crew.run("sleep 2.3 * rank; comm.barrier(timeout: 60); roll_call")).to all(eq(3))
        expect(crew.try("roll_call", on: [0])).to all(have_raised("TimeoutError", /after 2 s/, ranks: [1]))
      end

      ["comm.barrier(timeout: 0.1)", "comm.barrier(timeout: 0.1, async: true).wait"].each do |call|
        it "ends #{call} early, and names who is late" do
          crew.run("roll_call")
          expect(crew.try(call, on: [0])).to all(have_raised("TimeoutError", /after 0.1 s/, ranks: [1]))
        end
      end
    end
  end

  it "must be a positive number", :bad_input do
    C::Communicator.open(host_ranks: 2) do |comm|
      [0, -1, "5", Float::NAN].each { |timeout| expect { comm.barrier(timeout:) }.to raise_error(ArgumentError, /positive number/) }
      expect(comm.barrier(timeout: Float::INFINITY)).to be_nil
    end
  end
end
