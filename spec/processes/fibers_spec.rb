# frozen_string_literal: true

RSpec.describe "A wait under a fiber scheduler" do
  [*Helpers::MODES.values_at(0, 2), Helpers::HOST_MODES.first].each do |mode|
    context "with #{mode.name}", mode.metadata do
      let(:crew) { standing_crew(2) }

      { "a collective" => "comm.all_reduce(buffer([rank + 1])).to_a.first",
        "a Work" => "comm.all_reduce(buffer([rank + 1]), async: true).value.to_a.first",
        "a value" => "comm.all_reduce_value(rank + 1.0)",
        "a receive" => "comm.exchange(buffer([3]), to: 1 - rank, into: buffer([0]), from: 1 - rank).to_a.first" }.each do |what, call|
        it "for #{what} lets another fiber do what the other process is waiting for" do
          expect(crew.run(<<~RUBY)).to all(eq([3, 3]))
            other = comm.split(color: 0)
            calls = [proc { #{call} }, proc { roll_call(other) }]
            (rank.zero? ? Scheduler.run(*calls) : calls.reverse.map(&:call)).tap { other.destroy! }
          RUBY
        end
      end

      it "keeps the fibers' calls on one communicator in their order" do
        expect(crew.run(<<~RUBY)).to all(eq([1, 2, 3]))
          comm.barrier
          sleep 0.05 * rank
          Scheduler.run(*[1, 2, 3].map { |step| proc { comm.all_reduce(buffer([step * rank])).to_a.first } })
        RUBY
      end
    end
  end

  context "with host ranks", Helpers::MODES.first.metadata do
    let(:crew) { standing_crew(2) }

    before { crew.run("roll_call") }

    it "does not write to a copy that another fiber makes of its String" do
      expect(crew.run(<<~RUBY)).to eq([[[3], [1]], [[3], [2]]])
        string = [rank + 1].pack("l") * 100_000
        sleep 0.1 * rank
        copy = string.dup
        Scheduler.run(proc { comm.all_reduce(string, dtype: :int32) }, proc { copy = string.dup if rank.zero? })
        [distinct(string), distinct(copy)]
      RUBY
    end

    it "ends when the scheduler raises in its fiber, as any interrupted call does" do
      expect(crew.run(<<~RUBY, on: [0])).to match([[have_raised("IOError")]])
        Scheduler.run(proc { @waiting = Fiber.current; comm.barrier }, proc { Fiber.scheduler.interrupt(@waiting, IOError) }).take(1)
      RUBY
      expect(crew.try("roll_call", on: [1])).to all(have_raised("PeerLostError", /interrupted/, ranks: [0]))
    end

    it "fails the communicator if its thread ends and never resumes it" do
      crew.run(<<~RUBY, on: [0])
        Thread.new do
          Fiber.set_scheduler(Class.new(Scheduler) { def close = nil }.new)
          Fiber.schedule { comm.all_reduce(buffer([1] * 100_000)) }
        end.join
        GC.start
      RUBY
      expect(crew.try("comm.barrier", on: [0])).to all(have_raised("CommunicatorError", /thread has ended/))
      expect(crew.try("roll_call", on: [1])).to all(have_raised("PeerLostError", ranks: [0]))
      expect(crew.run("comm.initialize!; roll_call")).to all(eq(3))
    end
  end
end
