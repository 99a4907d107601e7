# frozen_string_literal: true

RSpec.describe "A wait under a fiber scheduler" do
  [*Helpers::MODES.values_at(0, 2), Helpers::HOST_MODES.first].each do |mode|
    context "with #{mode.name}", mode.metadata do
      let(:crew) { standing_crew(2) }

      { "a collective" => "comm.all_reduce(buffer([rank + 1])).to_a.first",
        "a Work" => "comm.all_reduce(buffer([rank + 1]), async: true).value.to_a.first",
        "a value" => "comm.all_reduce_value(rank + 1.0)",
        "a split" => "comm.split(color: 0).then { |part| roll_call(part).tap { part.destroy! } }",
        "a receive" => "comm.exchange(buffer([3]), to: 1 - rank, into: buffer([0]), from: 1 - rank).to_a.first" }.each do |what, call|
        it "for #{what} lets another fiber do what the other process is waiting for" do
          expect(crew.run(<<~RUBY)).to all(eq([3, 3]))
            other = comm.split(color: 0)
            calls = [proc { #{call} }, proc { roll_call(other) }]
            (rank.zero? ? Scheduler.run(*calls) : calls.reverse.map(&:call)).tap { other.destroy! }
          RUBY
        end
      end
    end
  end

  context "with a GPU each", Helpers::A_GPU_EACH.metadata do
    { "fibers" => "Scheduler.run(*jobs)", "threads" => "jobs.map { Thread.new(&_1) }.map(&:value)" }.each do |what, run_all|
      it "lets four #{what} use a communicator each" do
        expect(crew_of(3).run(<<~RUBY)).to all(eq([[3], [12], [102], [1002]]))
          jobs = [1, 10, 100, 1000].map do |first|
            part, tensor = comm.split(color: 0), buffer([first + rank] * 3000)
            proc do
              30.times do |round|
                sleep(0.001 * ((round + rank) % 4))
                part.all_reduce(tensor, op: :max)
              end
              tensor.to_a.uniq
            end
          end
          #{run_all}
        RUBY
      end
    end

    context "when a paused fiber has locked the GPUs", :bad_input do
      let(:crew) { crew_of(2) }

      # Rank 1's fiber pauses in the call's agreement. Rank 0 comes later, so its own gets as far as locking the GPUs.
      def meanwhile(code)
        crew.run("@other = open_communicator(timeout: 3); @first, @second = [comm, @other].map { _1.all_reduce(buffer([1])) }; nil")
        calls = "Scheduler.run(proc { comm.all_reduce(@first).to_a }) { %s; report(#{code}) }"
        crew.start(format(calls, "report(:paused)"), on: [1])
        crew.outcomes(of: [1])
        crew.start(format(calls, "nil"), on: [0])
        crew.outcomes.tap { expect(crew.outcomes).to all(eq([[4]])) }
      end

      it "refuses a blocking fiber's call" do
        expect(meanwhile("outcome { @other.all_reduce(@second) }"))
          .to match([have_raised("CommunicatorError", /Fiber.schedule/), have_raised("PeerLostError", ranks: [0])])
      end

      it "blames none of its ranks if another thread's call times out" do
        expect(meanwhile("Thread.new { outcome { @other.all_reduce(@second) } }.value"))
          .to all(have_raised("TimeoutError", /another communicator's call keeps their GPUs/, ranks: []))
      end
    end
  end

  context "with host ranks", Helpers::MODES.first.metadata do
    let(:crew) { standing_crew(2) }

    before { crew.run("roll_call") }

    # Rank 1 stays away, so rank 0's first fiber waits.
    { "a collective" => ["comm.barrier", "roll_call"],
      "the Work of a collective" => ["comm.barrier(async: true).wait", "comm.all_reduce_value(1.0)"],
      "a collective, for a group" => ["comm.barrier", "comm.group { comm.all_reduce(buffer([1])) }"],
      "a message from the same rank" => ["comm.recv(buffer([0]), src_rank: 1, async: true).wait", "comm.recv(buffer([0]), src_rank: 1)"] }
      .each do |what, (first, second)|
      it "refuses a call that could change places with another fiber's wait for #{what}", :bad_input do
        expect(crew.run("[*Scheduler.run(proc { #{first} }, proc { #{second} }), comm.ready?]", on: [0]).first)
          .to match([have_raised(/Error/, /another of its fibers/), have_raised("CommunicatorError", /another of its fibers.*split/), false])
        expect(crew.try("roll_call", on: [1])).to all(have_raised("PeerLostError", /another of its fibers/, ranks: [0]))
      end
    end

    # Rank 1 sums the first fiber's tensor with that of rank 0's second fiber, which nothing can tell at that point.
    { "a message" => ["comm.recv(buffer([0]), src_rank: 1, async: true).wait", "comm.send(buffer([1]), dest_rank: 0)"],
      "another communicator" => ["@other.barrier", "@other.barrier"] }.each do |what, (early, late)|
      it "fails the communicator if a fiber comes to it after being overtaken in a wait for #{what}", :bad_input do
        crew.run("@other = comm.split(color: 0); nil")
        crew.start("Scheduler.run(proc { #{early}; roll_call }, proc { roll_call }).first", on: [0])
        crew.run("roll_call; #{late}", on: [1])
        expect(crew.outcomes(of: [0])).to all(have_raised("CommunicatorError", /overtook.*discard their results/))
        expect(crew.try("roll_call", on: [1])).to all(have_raised("PeerLostError", /overtook/, ranks: [0]))
      end
    end

    it "refuses such a call in a blocking fiber too", :bad_input do
      crew.start("Scheduler.run(proc { comm.barrier(async: true).wait }) { report(outcome { roll_call }) }", on: [0])
      expect(crew.outcomes(of: [0, 0]).first).to have_raised("CommunicatorError", /another of its fibers/)
    end

    it "refuses to start two communicators at one address at once", :bad_input do
      crew.start("Scheduler.run(proc { roll_call(open_communicator) }, proc { report(outcome { open_communicator }) })", on: [0])
      expect(crew.outcomes(of: [0])).to all(have_raised("CommunicatorError", /Another fiber has started/))
      expect(crew.run("roll_call(open_communicator)", on: [1]) + crew.outcomes(of: [0])).to match([3, [3, anything]])
    end

    it "keeps the order of calls that several fibers make in blocking fibers" do
      expect(crew.run(<<~RUBY)).to all(eq([[0, 2], [20, 22], [40, 42]]))
        call = proc do |number|
          sleep 0.02 if rank == 1
          comm.all_reduce_value(number)
        end
        Scheduler.run(*[0, 10, 20].map { |first| proc { Fiber.new(blocking: true) { [first, first + 1].map(&call) }.resume } })
      RUBY
    end

    it "lets each step start a fiber on the communicator that the last step's fiber used" do
      expect(crew.run(<<~RUBY)).to all(eq([[[3, 3, 3]] * 3]))
        other = comm.split(color: 0)
        step = proc do
          sums = []
          Fiber.schedule { 2.times { sums << (sleep(0.01) && roll_call(other)) } }
          sleep 0.05 if rank == 1
          own = roll_call
          sleep 0.001 until sums.size == 2
          [own, *sums]
        end
        Scheduler.run(proc { Array.new(3, &step) }).tap { other.destroy! }
      RUBY
    end

    it "lets a fiber send while another waits for the Work of a receive" do
      crew.start("comm.send(comm.recv(buffer([0]), src_rank: 0), dest_rank: 0)", on: [1])
      jobs = "proc { comm.recv(buffer([0]), src_rank: 1, async: true).value.to_a }, proc { comm.send(buffer([7]), dest_rank: 1) }"
      expect(crew.run("Scheduler.run(#{jobs})", on: [0]) + crew.outcomes(of: [1])).to eq([[[7], nil], nil])
    end

    it "lets two fibers of one thread be the two processes of a communicator" do
      expect(crew.run(<<~RUBY, on: [0])).to eq([[3, 3]])
        join = proc { |rank| C::Communicator.open(host_ranks: 1, rank:, world_size: 2, timeout: 30) { _1.all_reduce_value(rank + 1) } }
        Scheduler.run(proc { join.call(0) }, proc { join.call(1) })
      RUBY
    end

    it "does not write to a copy that another fiber makes of its String" do
      expect(crew.run(<<~RUBY)).to eq([[[3], [1]], [[3], [2]]])
        string = [rank + 1].pack("l") * 100_000
        other, copy = comm.split(color: 0), nil
        calls = [proc { comm.all_reduce(string, dtype: :int32) }, proc { (copy = string.dup) && other.barrier }]
        rank.zero? ? Scheduler.run(*calls) : calls.reverse.each(&:call)
        [distinct(string), distinct(copy)].tap { other.destroy! }
      RUBY
    end

    it "fails the communicator if the scheduler raises in its fiber", :bad_input do
      expect(crew.try(<<~RUBY, on: [0])).to match([have_raised("IOError")])
        Scheduler.run(proc { @fiber = Fiber.current; comm.barrier }, proc { Fiber.scheduler.fiber_interrupt(@fiber, IOError) }).first
      RUBY
      expect(crew.try("roll_call", on: [1])).to all(have_raised("PeerLostError", /interrupted/, ranks: [0]))
    end

    it "refuses a blocking fiber's wait for its turn, which could never come", :bad_input do
      crew.start("Scheduler.run(proc { roll_call }) { report(outcome { comm.send(buffer([1]), dest_rank: 1) }) }", on: [0])
      expect(crew.outcomes(of: [0])).to all(have_raised("CommunicatorError", /Fiber.schedule/))
      expect(crew.run("roll_call", on: [1]) + crew.outcomes(of: [0])).to eq([3, [3]])
    end

    it "fails the communicator if its thread ends and never resumes it", :bad_input do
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
