# frozen_string_literal: true

RSpec.describe "A job that grows" do
  let(:crew) { crew_of(3).tap { _1.run("roll_call") } }
  let(:members) { [0, 1, 2] }

  # Returns the newcomer's number, once the job has noticed it.
  def newcomer_at_door(code = "join_job.rank", on: members, count: 1, **options)
    crew.add(**options).tap do |newcomer|
      crew.start(code, on: [newcomer])
      crew.run("await_newcomers(#{count})", on:)
    end
  end

  [*Helpers::MODES.values_at(0, 2), *Helpers::HOST_MODES.first(3), Helpers::A_GPU_EACH].each do |mode|
    context "with #{mode.name}", **mode.metadata do
      it "gives a newcomer the last rank, and gets random calls right with it" do
        expect(crew.run("[comm.waiting, comm.grow.equal?(comm)]")).to all(eq([0, true]))
        newcomer = newcomer_at_door
        expect(crew.run("@old = comm; grow_by(timeout: 10).rank", on: members) + crew.outcomes(of: [newcomer])).to eq([0, 1, 2, 3])
        expect(crew.run("8.times { Trial.new(comm, _1, largest: 100_000).run }; [comm.size, roll_call, comm.joined?]"))
          .to eq([*[[4, 10, false]] * 3, [4, 10, true]])
        expect(crew.try("@old.barrier", on: members)).to all(have_raised("CommunicatorError", /ended in a grow/))
      end

      it "replaces every first process, rank 0 first", :kills do
        living = members.inject(members) do |before, victim|
          crew.run("comm.waiting", on: before)
          crew.signal("KILL", victim)
          crew.run("@comm = comm.shrink; nil", on: rest = before - [victim])
          newcomer = newcomer_at_door(on: rest)
          crew.run("grow_by(timeout: 10); nil", on: rest)
          rest + [newcomer].tap { crew.outcomes(of: _1) }
        end
        expect(crew.run("[comm.rank, roll_call]", on: living)).to eq([[0, 15], [1, 15], [2, 15]])
      end
    end
  end

  Helpers::PROCESS_MODES.select { ["host ranks", "two processes a host"].include?(_1.name) }.each do |mode|
    context "with #{mode.name}", **mode.metadata do
      [0, 0.003, 0.01, 0.03].product(%w[KILL STOP]).each do |delay, signal|
        it "goes on when a newcomer gets SIG#{signal} #{delay} s into its admission", :slow do
          doomed = newcomer_at_door
          crew.start("@comm = comm.grow(timeout: 0.5); comm.size", on: members)
          sleep delay
          crew.signal(signal, doomed)
          sizes = crew.outcomes(of: members)
          expect(sizes).to eq([3] * 3).or eq([4] * 3)
          # It was a member already, and so is lost as any other.
          crew.signal("KILL", doomed) && crew.run("@comm = comm.shrink; nil", on: members) if sizes.first == 4
          expect(crew.run("sleep 0.05 until comm.waiting.zero?; roll_call", on: members)).to all(eq(6))
          sound = newcomer_at_door
          expect(crew.run("grow_by.size", on: members) + crew.outcomes(of: [sound])).to eq([4, 4, 4, 3])
        end
      end

      it "cancels a receive that has had no message, and blames nobody" do
        newcomer = newcomer_at_door
        crew.run("@work = comm.recv(C::Buffer.zeros(4), src_rank: 1, async: true); nil", on: [0])
        crew.run("grow_by; nil", on: members) && crew.outcomes(of: [newcomer])
        expect(crew.try("@work.wait", on: [0])).to all(have_raised("CommunicatorError", /cancelled/))
        expect(crew.run("roll_call")).to all(eq(10))
      end

      it "lets a newcomer try again when another that came with it has died" do
        doomed, sound = [1, 2].map { |count| newcomer_at_door(count:) }
        crew.signal("STOP", doomed)
        expect(crew.run("comm.grow(timeout: 0.3).size", on: members)).to all(eq(3))
        crew.signal("KILL", doomed)
        expect(crew.run("grow_by.size", on: members) + crew.outcomes(of: [sound])).to eq([4, 4, 4, 3])
      end

      it "admits several at once, with their own numbers of ranks, as far as there is room" do
        large, *small = [7, 2, 3].each_with_index.map { |ranks, index| newcomer_at_door("join_job(#{ranks}).local_ranks", count: index + 1) }
        expect(crew.run("[comm.waiting(max_size: 9), (@comm = comm.grow(max_size: 9)).size]", on: members)).to all(eq([2, 8]))
        expect(crew.outcomes(of: small)).to eq([[3, 4], [5, 6, 7]]).or eq([[6, 7], [3, 4, 5]])
        expect(crew.run("grow_by.size", on: members + small) + crew.outcomes(of: [large])).to eq([*[15] * 5, [*8..14]])
      end

      it "grows although a process that has been stopped and left out still has its door", :slow do
        crew.run("reopen(timeout: 1.5); comm.waiting; sleep 0.1")
        crew.signal("STOP", 0)
        crew.run("outcome { roll_call }; @comm = comm.shrink; nil", on: [1, 2])
        crew.start("join_job(timeout: 60).rank", on: [newcomer = crew.add])
        expect(crew.run("grow_by while comm.size == 2", on: [1, 2]).then { crew.outcomes(of: [newcomer]) }).to eq([2])
      end

      it "frees the address for another start of the job, and takes it back" do
        crew.run("comm.waiting; sleep 0.1")
        expect(crew.run("open_communicator.then { |other| roll_call(other).tap { other.destroy! } }")).to all(eq(6))
        newcomer = newcomer_at_door
        expect(crew.run("grow_by.size", on: members) + crew.outcomes(of: [newcomer])).to eq([4, 4, 4, 3])
      end
    end
  end

  context "with host ranks", **Helpers::MODES.first.metadata do
    def refusal(code = "join_job", **env)
      crew.run("comm.waiting", on: members)
      crew.try(code, on: [crew.add(env:)]).first.tap { expect(crew.run("[comm.waiting, roll_call]", on: members)).to all(eq([0, 6])) }
    end

    it "grows from one process, and from one node to two", :hosts do
      alone = crew_of(1).tap { _1.run("comm.waiting") }
      alone.start("roll_call(C::Communicator.join(device: :cpu))", on: [alone.add(env: { "IGNIS_HOST_ID" => "far" })])
      expect(alone.run("grow_by; [roll_call, comm.explain(:all_reduce, bytes: 8)[:transports]]", on: [0])).to eq([[3, [:ucx]]])
    end

    it "keeps out a process with another secret, other settings or another job's name" do
      expect(refusal("IGNIS_TOKEN" => "other")).to have_raised("CommunicatorError", /token/)
      expect(refusal("IGNIS_ENCRYPT" => "off")).to have_raised("MismatchError", /IGNIS_ENCRYPT .* auto in the job and off in this/)
      expect(refusal("join_job(reproducible: true)")).to have_raised("MismatchError", /reproducible:/)
      named = crew_of(2, env: { "IGNIS_JOB" => "one" }).tap { _1.run("comm.waiting") }
      expect(named.try("join_job", on: [named.add(env: { "IGNIS_JOB" => "other" })])).to all(have_raised("CommunicatorError", /another job/))
    end

    it "tells a newcomer why it has waited in vain" do
      newcomer = crew.add
      expect(crew.try("join_job(timeout: 0.3)", on: [newcomer])).to all(have_raised("TimeoutError", /no job takes newcomers/))
      crew.run("comm.waiting", on: members)
      expect(crew.try("join_job(timeout: 1)", on: [newcomer])).to all(have_raised("TimeoutError", /has not admitted/))
    end

    it "listens only from the first call of waiting until destroy!, and not in a forked child" do
      listening = -> { crew.run("listening_addresses.size").sum }
      expect(listening.call).to eq(0)
      crew.run("comm.waiting")
      eventually { listening.call == 1 }
      crew.run("@child = fork { sleep }; comm.destroy!")
      expect { TCPServer.new(Crew::ADDRESS, crew.port).close }.not_to raise_error
    ensure
      crew.run("Process.kill(:KILL, @child) if @child")
    end

    it "drops stray connections at its door" do
      crew.run("comm.waiting; sleep 0.1")
      strays = (["", "GET / HTTP/1.0\r\n\r\n", "IGNS\xFF\xFF\xFF\x7F", "IGNS\x11\0\0\0\0#{"a" * 16}"] * 100).map do |bytes|
        TCPSocket.new(Crew::ADDRESS, crew.port).tap { _1.write(bytes) }
      end
      newcomer = newcomer_at_door
      expect(crew.run("grow_by.size", on: members) + crew.outcomes(of: [newcomer])).to eq([4, 4, 4, 3])
    ensure
      strays&.each(&:close)
    end

    it "raises a mismatch where only some call grow, and refuses bad arguments in all", :bad_input do
      expect(crew.try("rank.zero? ? comm.grow : comm.barrier")).to all(have_raised("MismatchError", /grow/))
      expect(crew.try("comm.grow(timeout: rank)").map(&:name)).to eq(%w[ArgumentError MismatchError MismatchError])
      expect(crew.try("comm.split(color: 0).waiting")).to all(have_raised("CommunicatorError", /from split/))
      expect(crew.run("roll_call")).to all(eq(6))
      expect { C::Communicator.join(master: "here") }.to raise_error(ArgumentError, /HOST:PORT/)
      expect { C::Communicator.open(host_ranks: 1, &:waiting) }.to raise_error(ArgumentError, /needs master:/)
    end
  end
end
