# frozen_string_literal: true

RSpec.describe "A group between processes" do
  Helpers::PROCESS_MODES.each do |mode|
    context "with #{mode.name}", mode.metadata do
      let(:crew) { standing_crew(3).tap { _1.run("roll_call") } }

      it "gets random calls right, in tiny windows and tiles" do
        expect(crew.run(<<~RUBY)).to all(eq(4))
          ENV["IGNIS_TILE_BYTES"] = "#{mode.gpus.zero? ? 128 : 1024}"
          @comm = open_communicator([1, 2, 1])
          ENV["IGNIS_TILE_BYTES"] = nil
          #{mode.gpus.zero? ? 100 : 15}.times { |seed| GroupTrial.new(comm, seed).run }
          comm.size
        RUBY
      end

      it "gets small and large random calls right" do
        [40, mode.gpus.zero? ? 500_000 : 50_000].each do |largest|
          expect(crew.run("8.times { GroupTrial.new(comm, #{largest} + _1, largest: #{largest}).run }")).to all(eq(8))
        end
      end

      it "needs into: for a gather only at the root" do
        expect(crew.run(<<~RUBY)).to eq([nil, [[0], [1], [2]], nil])
          own, into = buffer([rank]), (Array.new(3) { buffer([9]) } if rank == 1)
          comm.group { comm.gather(own, root: 1, into:) }
          into && values(into)
        RUBY
      end

      it "passes messages round a ring in any order, beside a collective" do
        expect(crew.run(<<~RUBY)).to eq([[[2], [3]], [[0], [3]], [[1], [3]]])
          sent, received, sum = [rank, 9, rank].map { buffer([_1]) }
          calls = [-> { comm.recv(received, src_rank: (rank - 1) % 3) }, -> { comm.send(sent, dest_rank: (rank + 1) % 3) }, -> { comm.all_reduce(sum) }]
          comm.group { calls.rotate(rank).each(&:call) }
          values([received, sum])
        RUBY
      end
    end
  end

  context "with three processes" do
    let(:crew) { crew_of(3).tap { _1.run("roll_call; @sum, @received = [1, 0].map { buffer([_1]) }; nil") } }
    let(:messages) { "comm.send(buffer([@step = @step.to_i + 1]), dest_rank: (rank + 1) % 3); comm.recv(@received, src_rank: (rank - 1) % 3)" }

    it "is one call, however many collectives it has" do
      code = "comm.reset_stats; comm.group { 50.times { comm.all_reduce(+'abcd') && comm.broadcast!(buffer([1])) } }; comm.stats"
      expect(crew.run(code)).to all(include(calls: 1, bytes: 400, by_call: include(:group)))
    end

    it "needs only the processes that its messages are between" do
      code = "comm.group { comm.recv(@received, src_rank: 1 - rank); comm.send(buffer([rank + 5]), dest_rank: 1 - rank) }; @received.to_a"
      expect(crew.run(code, on: [0, 1])).to eq([[6], [5]])
    end

    it "takes 512 messages each way again and again, and refuses more", :bad_input do
      swap = "comm.send([_1].pack('l'), dest_rank: 1 - rank) || comm.recv(+'....', src_rank: 1 - rank)"
      code = ->(count) { "comm.group { Array.new(#{count}) { #{swap} } }" }
      [crew, crew_on([0, 1]).tap { _1.run("roll_call") }].each do |both|
        expect(both.try(code.call(513), on: [0, 1])).to all(have_raised("ArgumentError", /up to 512 sends/))
        expect(both.run("Array.new(5) { #{code.call(512)}.join.unpack('l*') }.uniq", on: [0, 1])).to all(eq([[*0...512]]))
      end
    end

    it "changes nothing and leaves no message behind if the processes' collectives differ, or one is refused", :bad_input do
      { "comm.all_reduce(buffer([0]), op: rank == 2 ? :max : :sum)" => /2 x all_reduce with op :sum.*1 x all_reduce with op :max|:max.*2 x/,
        "comm.all_reduce(buffer([0] * (1 + rank)))" => /disagree on group.*Unequal sizes/,
        "comm.all_reduce(rank == 2 ? 'abcd'.freeze : buffer([0]))" => /frozen/,
        "comm.all_reduce(rank == 2 ? @sum : buffer([0]))" => /shares memory/ }.each do |call, message|
        expect(crew.try("comm.group { #{messages}; comm.all_reduce(@sum); #{call} }")).to all(have_raised(/Mismatch|Frozen|Argument/, message))
      end
      expect(crew.run("comm.group { #{messages}; comm.all_reduce(@sum) }; values([@sum, @received])")).to all(eq([[3], [5]]))
    end

    it "tells the other end of messages that it has refused", :bad_input do
      code = ->(into) { "comm.group { comm.send(buffer([@step = @step.to_i + 1]), dest_rank: 1 - rank); comm.recv(#{into}, src_rank: 1 - rank) }" }
      expect(crew.try(code.call("rank == 0 ? 'abcd'.freeze : @received"), on: [0, 1])).to all(have_raised(/Mismatch|Frozen/, /frozen/))
      expect(crew.run("#{code.call("@received")}.to_a", on: [0, 1])).to all(eq([2]))
    end

    it "fails the communicator if its block raises, since the others' calls are unknown" do
      outcomes = crew.try("comm.group { raise IOError if rank == 1; comm.all_reduce(@sum) }")
      expect(outcomes).to match([have_raised("PeerLostError"), have_raised("IOError"), have_raised("PeerLostError")])
      expect(crew.run("[@sum.to_a, roll_call(comm.shrink)]")).to all(eq([[1], 6]))
    end

    { "a collective" => ["comm.broadcast!(@sum, root: 9)", /refused a call in a group.*9/],
      "a receive" => ["comm.recv(@sum, src_rank: 9)", /refused a call in a group.*9/],
      "an inner group" => ["comm.group { raise IOError }", /left a group/] }.each do |what, (call, cause)|
      it "fails the communicator if the error of #{what} is rescued in its block, since the group would lack a call", :bad_input do
        outcomes = crew.try("comm.group { outcome { #{call} } if rank == 0; comm.all_reduce(@received) }")
        expect(outcomes).to all(have_raised("PeerLostError", cause, ranks: [0]))
      end
    end

    it "is never dropped from a ready communicator by an interrupt after its block" do
      expect(crew.run(<<~RUBY).first).to include(6).and all(eq(6).or(have_raised("PeerLostError")))
        Array.new(40) do |at|
          tensor, returns = buffer([1]), nil
          trace = TracePoint.new(:c_return) { |_| raise IOError if rank == 0 && returns && (returns += 1) == at + 1 }
          outcome { trace.enable { comm.group { comm.all_reduce(tensor).then { returns = 0 } } } }
          outcome { roll_call }.tap { @comm = comm.shrink }
        end
      RUBY
    end

    it "drops its messages if it fails, even if it only receives", :bad_input do
      crew.run("[7, 8].each { comm.send(buffer([_1]), dest_rank: 1) }", on: [0])
      expect(crew.try("comm.group { comm.recv(buffer([0, 0]), src_rank: 0) }", on: [1])).to all(have_raised("MismatchError", /dropped/))
      expect(crew.run("comm.group { comm.recv(@received, src_rank: 0) }.to_a", on: [1])).to eq([[8]])
    end

    it "drops the message of a send_recv that its receiver refuses", :bad_input do
      code = ->(number, into) { "comm.group { comm.send_recv(buffer([#{number}]), src_rank: 0, dst_buffer: #{into}, dst_rank: 1) }" }
      { "'abcd'.freeze" => "FrozenError", "buffer([0, 0])" => "MismatchError" }.each do |into, error|
        expect(crew.try(code.call(7, into), on: [0, 1])).to match([nil, have_raised(error)])
        expect(crew.run("#{code.call(8, "@received")}; @received.to_a", on: [0, 1]).last).to eq([8])
      end
    end

    it "fails the communicator if a message fails after its collectives have run", :bad_input do
      message = "comm.send(buffer([1, 2]), dest_rank: 1) if rank == 0; comm.recv(@received, src_rank: 0) if rank == 1"
      expect(crew.try("comm.group { comm.all_reduce(@sum); #{message} }")[1])
        .to have_raised("CommunicatorError", /collectives have run.*Unequal sizes/)
      expect(crew.run("comm.ready?")).to all(be(false))
    end
  end
end
