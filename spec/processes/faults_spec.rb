# frozen_string_literal: true

RSpec.describe "Faults between processes" do
  Helpers::PROCESS_MODES.each do |mode|
    context "with #{mode.name}", mode.metadata do
      describe "a disagreement" do
        let(:crew) { standing_crew(3) }

        {
          "counts" => ["comm.all_reduce(@t = buffer([1] * (rank.zero? ? 409_600 : 409_598)))", /409600 elements.*409598 elements/],
          "4 elements against 0" => ["comm.all_reduce(@t = buffer([1] * (rank.zero? ? 4 : 0)))", /4 elements.* 0 elements/],
          "dtypes" => ["comm.all_reduce(@t = buffer([1, 1], dtype: rank == 1 ? :int32 : :float32))", /rank 0's.*float32.*rank 1's.*int32/],
          "the dtypes of a gather" => ["comm.gather(@t = buffer([1], dtype: rank == 1 ? :int32 : :float32))", /float32.*int32/],
          "ops" => ["comm.all_reduce(@t = buffer([1]), op: rank == 2 ? :max : :sum)", /(?=.*:max)(?=.*:sum).*ank 2/],
          "roots" => ["comm.broadcast!(@t = buffer([1]), root: rank)", /root \d.*root \d/],
          "algorithms" => ["comm.all_reduce(@t = buffer([1]), algorithm: rank == 2 ? :ring : :tree)", /(?=.*:ring)(?=.*:tree)/],
          "calls" => ["@t = buffer([1]); rank == 1 ? comm.barrier : comm.all_reduce(@t)", /(?=.*barrier)(?=.*all_reduce)/],
          "the number of tensors" => ["comm.all_reduce_many([@t = buffer([1])] + Array.new(rank) { buffer([1]) })", /of \d tensors/],
          "a pair's size" => ["comm.all_to_all([@t = buffer([1])] * 3, Array.new(3) { buffer([0] * (rank == 2 ? 2 : 1)) })", /Unequal sizes/],
          "an asynchronous call" => ["comm.all_reduce(@t = buffer([1] * (rank + 1)), async: true).wait", /Unequal sizes/],
          "a receive against a collective" => ["@t = buffer([1]); rank == 1 ? comm.recv(@t, src_rank: 0) : comm.barrier", /message from rank 0/]
        }.each do |what, (call, message)|
          it "on #{what} raises everywhere and changes nothing" do
            crew.run("roll_call")
            expect(crew.try(call)).to all(have_raised("MismatchError", message))
            expect(crew.run("[@t.to_a.uniq.map(&:to_f) - [1.0], comm.ready?, roll_call]")).to all(eq([[], true, 6]))
          end
        end

        it "is seen in a call that all have made before" do
          crew.run("@a, @b = buffer([1]), buffer([1, 1]); 2.times { [@a, @b].each { comm.all_reduce(_1, op: :max) } }")
          expect(crew.try("comm.all_reduce(rank == 1 ? @a : @b, op: :max)")).to all(have_raised("MismatchError"))
        end
      end

      describe "a refusal", :bad_input do
        let(:crew) { standing_crew(3) }

        ["comm.all_reduce(buffer([1]), op: :nope)", "comm.all_reduce(buffer([1]).freeze)", "comm.all_reduce(Object.new)",
         "comm.all_reduce([])", "comm.all_reduce(buffer([1]), opp: :sum)", "comm.all_reduce", "comm.reduce(buffer([1]), root: 9)",
         "comm.all_reduce(buffer([1]).tap(&:free), async: true)", "buffer([1]).then { comm.all_reduce_many([_1, _1]) }",
         "buffer([1]).then { comm.all_reduce_many([_1, _1], async: true) }", "comm.split(color: 'red')",
         "C::DistributedEnv.new(comm).all_gather(3)", "C::DistributedEnv.new(comm).broadcast('', rot: 1)",
         "comm.all_reduce(Class.new { def nbytes = raise(NotImplementedError) }.new)"].each do |call|
          it "of #{call} is a mismatch elsewhere" do
            crew.run("roll_call")
            outcomes = crew.try("rank == 1 ? #{call} : roll_call")
            expect(outcomes.delete_at(1).name).to match(/ArgumentError|FrozenError|NotImplementedError/)
            expect(outcomes).to all(have_raised("MismatchError", /rank 1 refused the call/))
            expect(crew.run("roll_call")).to all(eq(6))
          end
        end

        it "raises at once, and is still a mismatch after its process has left" do
          crew.run("roll_call")
          expect(crew.try("begin; comm.all_reduce(nil); ensure; comm.destroy!; end", on: [2])).to all(have_raised("ArgumentError"))
          expect(crew.try("sleep rank * 0.2; roll_call", on: [0, 1])).to all(have_raised("MismatchError", /rank 2 refused/))
        end

        it "is each process's own error if all make it" do
          expect(crew.try("comm.all_reduce(buffer([1], dtype: :int32), op: :avg, algorithm: :ring)")).to all(have_raised("ArgumentError", /:auto/))
          expect(crew.run("roll_call")).to all(eq(6))
        end
      end

      it "names a process that is killed while the others wait, and one is late; and shrinks", :kills do
        crew = crew_of(4)
        crew.run("roll_call")
        crew.start_waiting("roll_call", on: [0, 1, 2])
        killed = crew.signal("KILL", 1)
        expect(crew.outcomes(of: [0, 2]) + crew.try("roll_call", on: [3]))
          .to all(have_raised("PeerLostError", /rank 1/, ranks: [1], time: be < killed + 1))
        expect(crew.try("comm.barrier", on: [0, 2, 3])).to all(have_raised("PeerLostError", ranks: [1]))
        expect(crew.run("rest = comm.shrink; comm.destroy!; [rest.rank, rest.size, roll_call(rest)]", on: [0, 2, 3]))
          .to eq(Array.new(3) { [_1, 3, 8] })
      end

      it "names a stopped process in a timeout, and shrinks without it" do
        crew = crew_of(3)
        crew.run("reopen(timeout: 2)")
        crew.signal("STOP", 0)
        expect(crew.try("roll_call", on: [1, 2])).to all(have_raised("TimeoutError", /rank 0 never arrived/, ranks: [0]))
        expect(crew.run("roll_call(comm.shrink)", on: [1, 2])).to eq([5, 5])
        crew.signal("CONT", 0)
        timed_out = have_raised("TimeoutError", ranks: [0])
        # Between hosts, the others' values may arrive before the news of their timeout, and then make the right sum.
        expect(crew.try("roll_call", on: [0])).to all(mode.per_host ? timed_out.or(eq(6)) : timed_out)
        expect(crew.try("comm.shrink", on: [0])).to all(have_raised("CommunicatorError", /without this one/))
      end

      it "ends a wait for Ctrl-C, Timeout and Thread#kill, after which all can shrink" do
        crew = standing_crew(3)
        { "once_waiting { @due = now; Process.kill('INT', $$) }; comm.all_reduce(@t)" => "Interrupt",
          "@due = now + 0.1; Timeout.timeout(0.1) { comm.all_reduce(@t) }" => "Timeout::Error",
          "waiting(Thread.new { comm.all_reduce(@t) }).tap { @due = now }.kill.join; raise 'killed'" => "RuntimeError" }.each do |wait, error|
          crew.run("comm.all_reduce(@t = buffer([1])); nil")
          crew.start_waiting("comm.all_reduce(@t)", on: [1])
          expect(crew.run("outcome { #{wait} }.then { [_1.name, _1.time - @due] }", on: [0])).to match([[error, be < 0.2]])
          expect(crew.outcomes(of: [1])).to all(have_raised("PeerLostError", /interrupted/, ranks: [0]))
          expect(crew.run("@comm = comm.shrink; roll_call")).to all(eq(6))
        end
      end

      it "goes on waiting through a trapped signal, while other threads run and it uses little time" do
        crew = standing_crew(3)
        crew.run("roll_call")
        crew.start(<<~RUBY, on: [0])
          seen = []
          trap("USR1") { report(seen << :signal) }
          once_waiting { seen << :thread; Process.kill("USR1", $$) }
          before = Process.clock_gettime(Process::CLOCK_THREAD_CPUTIME_ID)
          [roll_call, Process.clock_gettime(Process::CLOCK_THREAD_CPUTIME_ID) - before]
        RUBY
        expect(crew.outcomes(of: [0])).to eq([%i[thread signal]])
        crew.run("sleep 0.6; roll_call", on: [1, 2])
        expect(crew.outcomes(of: [0])).to match([[6, be < 0.2]])
      end

      it "lets another thread abort a wait" do
        crew = standing_crew(3)
        crew.run("roll_call")
        outcomes = crew.try("once_waiting { comm.abort! } if rank.zero?; roll_call", on: [0, 1])
        expect(outcomes).to match([have_raised("CommunicatorError", /aborted/), have_raised("PeerLostError", /abort!/, ranks: [0])])
        expect(crew.run("roll_call(comm.shrink)", on: [1, 2]) + crew.run("comm.ready?", on: [0])).to eq([5, 5, false])
      end

      it "survives random kills in random calls", :kills, :slow do
        expect(Soak.new(seed: 7, env: mode.env, kinds: [:kill]).run(mode.gpus.zero? ? 12 : 3).delays).to all(be < 1)
      end
    end
  end

  { "exits" => "exit", "aborts" => "$stderr.reopen(File::NULL); abort 'no'", "destroys its communicator" => "comm.destroy!",
    "dies while a forked child lives on" => "fork { sleep 3; exit! }; Process.kill('KILL', $$)", "execs" => "exec 'sleep', '3'" }.each do |how, code|
    it "names a process that #{how}" do
      skip "QEMU lacks set_robust_list, and only a robust futex shows an exec" if how == "execs" && Qemu.active?
      crew = crew_of(2)
      crew.run("roll_call")
      start = crew.start(code, on: [1]).then { Crew.now }
      expect(crew.try("roll_call", on: [0])).to all(have_raised("PeerLostError", ranks: [1], time: be < start + 1))
      expect(crew.run("[roll_call(comm.shrink), comm.destroy!.then { comm.ready? }]", on: [0])).to eq([[1, false]])
    end
  end

  it "blames a late process, and not one that waits for it" do
    crew = crew_of(3).tap { _1.run("reopen(timeout: 1)") }
    expect(crew.try("sleep 0.3 if rank == 1; comm.recv(buffer([0]), src_rank: rank - 1)", on: [1, 2])).to all(have_raised("TimeoutError", ranks: [0]))
  end

  it "names a process that is stopped in the middle of a ring", :slow do
    3.times do |round|
      crew = crew_of(4).tap { _1.run("@t = C::Buffer.zeros(1 << 22); reopen(timeout: 1)") }
      crew.start("loop { comm.all_reduce(@t, algorithm: :ring) }")
      sleep(0.05 + (round * 0.007)).then { crew.signal("STOP", 2) }
      expect(crew.outcomes(of: [0, 1, 3])).to all(have_raised("TimeoutError", ranks: [2]))
    end
  end

  { "STOP" => "TimeoutError", "KILL" => "PeerLostError" }.each do |signal, error|
    it "names a process that gets SIG#{signal} in the middle of a pipelined call", :slow do
      crew = crew_of(3, env: { "IGNIS_TILE_BYTES" => "4096" })
      crew.run("reopen(timeout: 2); @t = [0].pack('f') * (1 << 22); comm.all_reduce(@t); nil")
      crew.start("loop { comm.all_reduce(@t) }")
      sleep(0.1).then { crew.signal(signal, 2) }
      expect(crew.outcomes(of: [0, 1])).to all(have_raised(error, ranks: [2]))
      expect(crew.run("comm.shrink.all_reduce([1].pack('f') * 100_000).unpack('f*').uniq", on: [0, 1])).to all(eq([2]))
    end
  end

  { "waits for its turn" => "waiting(Thread.new { outcome { roll_call } }); Timeout.timeout(0.1, IOError) { roll_call }",
    "asks a tensor for its size" => "catch(:out) { comm.all_reduce(Class.new { def nbytes = throw(:out) }.new) }" }.each do |moment, code|
    it "never pairs a later call with one that was interrupted while it #{moment}" do
      crew = crew_of(2).tap { _1.run("roll_call") }
      crew.try(code, on: [0])
      expect(crew.try("roll_call")).to all(have_raised("PeerLostError", /interrupted/, ranks: [0]))
    end
  end

  it "lets another thread abort a start" do
    comm = C::Communicator.new(host_ranks: 1, rank: 1, world_size: 2, master: "127.0.0.1:#{crew_of(0).port}", timeout: 20)
    Thread.new { sleep(0.1).then { Crew.await_sleep(Process.pid) }.then { comm.abort! } }
    expect { comm.initialize! }.to raise_error(C::CommunicatorError, /aborted/)
  end

  it "does not take a forked child's exit for its parent's" do
    expect(crew_of(2).run(<<~RUBY)).to all(match([/forked child/, 3]))
      roll_call
      reader, writer = IO.pipe
      Process.wait(fork { writer.print outcome { comm.barrier }.message })
      [reader.read_nonblock(999), roll_call]
    RUBY
  end

  it "lets no child that a trap handler forks in a wait speak for its parent" do
    crew = crew_of(2).tap { _1.run("roll_call") }
    crew.start_waiting("parent = $$; trap('USR1') { fork }; outcome { roll_call }.tap { report(:child) && exit! if $$ != parent }", on: [0])
    crew.signal("USR1", 0)
    expect(crew.outcomes(of: [0]) + crew.run("roll_call", on: [1]) + crew.outcomes(of: [0])).to eq([:child, 3, 3])
    expect(crew.run("sleep 0.1 * (1 - rank); roll_call")).to eq([3, 3])
  end

  it "shrinks past a process that dies during the shrink" do
    crew = crew_of(4)
    crew.run("roll_call")
    crew.signal("KILL", 3)
    crew.start_waiting("roll_call(comm.shrink)", on: [0, 1])
    crew.signal("KILL", 0)
    expect(crew.run("roll_call(comm.shrink)", on: [2]) + crew.outcomes(of: [1])).to eq([5, 5])
  end

  it "starts afresh with initialize! after a failure" do
    crew = crew_of(2)
    crew.run("roll_call; comm.abort! if rank.zero?")
    expect(crew.run("sleep 0.05 while comm.ready?; comm.initialize!; roll_call")).to eq([3, 3])
  end
end
