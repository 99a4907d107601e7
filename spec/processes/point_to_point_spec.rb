# frozen_string_literal: true

RSpec.describe "Messages between processes" do
  Helpers::PROCESS_MODES.each do |mode|
    context "with #{mode.name}", mode.metadata do
      let(:crew) { standing_crew(3).tap { _1.run("roll_call") } }

      it "lets two ranks both send and then receive, while a third does nothing" do
        expect(crew.run(<<~RUBY, on: [0, 1])).to eq([[[], [1], [1], [1]], [[], [0], [0], [0]]])
          sizes = [0, 1, 1 << 18, 1 << 22]
          sizes.each { comm.send(C::Buffer.empty(_1, device: comm.device).fill(rank), dest_rank: 1 - rank) }
          sizes.map { |size| C::Buffer.empty(size, device: comm.device).tap { comm.recv(_1, src_rank: 1 - rank) }.to_binary.unpack("f*").uniq }
        RUBY
      end

      it "keeps the order of more messages than can be pending" do
        crew.start("tensor = buffer([0]); 1100.times { comm.send(tensor.fill(_1), dest_rank: 2) }", on: [0])
        expect(crew.run("sleep 0.2; tensor = buffer([0]); Array.new(1100) { comm.recv(tensor, src_rank: 0).to_a.first }", on: [2]))
          .to eq([[*0...1100]])
        crew.outcomes(of: [0])
      end

      it "keeps messages of any size whole, however far the receiver lags" do
        expect(crew.run(<<~RUBY, on: [0, 1]).last).to eq(0)
          random = Random.new(5)
          Array.new(40) { Array.new(random.rand(1..20)) { [random.rand(100), [0, 1, 1024, 1025].sample(random:)] } }.sum do |burst|
            burst.each { |number, size| comm.send(buffer([number] * size), dest_rank: 1) } if rank == 0
            rank == 0 ? 0 : burst.count { |number, size| comm.recv(buffer([-1] * size), src_rank: 0).to_a != [number] * size }
          end
        RUBY
      end

      it "matches each pair of ranks by itself" do
        expect(crew.run(<<~RUBY).map(&:last)).to eq([[[1], [0]], [[1], [0]], [[1], [0]]])
          @comm = open_communicator(2)
          on = ->(index, numbers) { C::Buffer.from(numbers, device: comm.devices[index]) }
          [0, 1].each { |src| [1, 2, 4].each { comm.send(on[src, [src]], src_rank: src, dest_rank: _1) } } if rank.zero?
          dst = [1, 2, 4][rank]
          [nil, [1, 0].map { |src| on[dst % 2, [9]].tap { comm.recv(_1, src_rank: src, dst_rank: dst) }.to_a }]
        RUBY
      end

      it "has both ends call send_recv" do
        expect(crew.run(<<~RUBY)).to eq([[2, 0], [1, 1], [2, 2]])
          tensor = buffer([rank, rank])
          comm.send_recv(rank == 2 ? tensor : nil, src_rank: 2, dst_buffer: rank.zero? ? tensor : nil, dst_rank: 0, size: 4)
          tensor.to_a
        RUBY
      end

      it "raises at the receiver for a wrong size, and keeps the message" do
        crew.run("comm.send(buffer([1, 2]), dest_rank: 1)", on: [0])
        expect(crew.try("comm.recv(buffer([0]), src_rank: 0)", on: [1])).to all(have_raised("MismatchError", /sent 8 bytes.*has 4/))
        expect(crew.run("buffer([0, 0]).tap { comm.recv(_1, src_rank: 0) }.to_a", on: [1])).to eq([[1, 2]])
      end

      it "tells the receiver of a refused send", :bad_input do
        expect(crew.try("rank.zero? ? comm.send(Object.new, dest_rank: 1) : comm.recv(buffer([0]), src_rank: 0)", on: [0, 1]))
          .to match([have_raised("ArgumentError"), have_raised("MismatchError", /rank 0 refused/)])
        expect(crew.try("comm.send(buffer([1]), src_rank: 2, dest_rank: 1)", on: [0])).to all(have_raised("ArgumentError", /another process/))
        expect(crew.run("roll_call")).to all(eq(6))
      end

      it "lets a send overtake receives that are under way" do
        expect(crew.run(<<~RUBY)).to eq([[2], [0], [1]])
          work = comm.recv(into = buffer([9]), src_rank: (rank - 1) % 3, async: true)
          comm.send(buffer([rank]), dest_rank: (rank + 1) % 3)
          work.wait.then { into.to_a }
        RUBY
      end

      it "lets collectives pass a receive, but not one on its buffer" do
        expect(crew.run(<<~RUBY)).to all(eq([6, [3], [15]]))
          tensor = buffer([rank.zero? ? 0 : 5])
          comm.recv(tensor, src_rank: 1, async: true) if rank.zero?
          results = [roll_call, comm.all_reduce(buffer([1]), async: true).value.to_a]
          sleep(0.05).then { comm.send(tensor, dest_rank: 0) } if rank == 1
          results << comm.all_reduce(tensor).to_a
        RUBY
      end

      it "leaves no message behind from a send_recv or an exchange that raises", :bad_input do
        crew.run("def pass(tensor) = comm.send_recv(tensor, src_rank: 0, dst_buffer: tensor, dst_rank: 1) || tensor.to_a")
        crew.run("def swap(into) = comm.exchange(buffer([rank + 5]), to: 1 - rank, into:, from: 1 - rank).to_a")
        calls = ["pass(buffer([1]).freeze)", "pass(buffer([2] * (rank + 1)))", "swap(rank.zero? ? buffer([0]).freeze : buffer([0]))"]
        expect(calls.map { crew.try(_1, on: [0, 1]).last.name }).to eq(%w[FrozenError MismatchError MismatchError])
        expect(crew.run("[pass(buffer([3 - rank])), swap(buffer([0]))]", on: [0, 1])).to eq([[[3], [6]], [[3], [5]]])
      end

      it "fails the communicator if an exchange has sent its message to a process that makes a collective" do
        crew.start("comm.barrier", on: [1, 2])
        expect(crew.try("comm.exchange(buffer([1]), to: 1, into: buffer([0]), from: 1)", on: [0])).to all(have_raised("MismatchError", /message/))
        expect(crew.outcomes(of: [1, 2])).to all(have_raised("PeerLostError", /asked for a message from rank 1/, ranks: [0]))
      end

      it "fails the communicator if an exchange has a valid and an invalid rank", :bad_input do
        outcomes = crew.try("comm.exchange(buffer([1]), to: rank + 1, into: buffer([0]), from: (rank - 1) % 3).to_a")
        expect(outcomes.values_at(0, 2)).to match([have_raised("PeerLostError", ranks: [2]), have_raised("ArgumentError")])
      end

      context "when both ends refuse", :bad_input do
        let(:pair) { crew_of(2) }
        let(:only_errors) do
          [have_raised("ArgumentError"), have_raised("MismatchError", /was skipped/).or(have_raised("PeerLostError")), have_raised(/Error/)]
        end

        it "gives no earlier step's message to ranks that have skipped the receive after a refused send" do
          step = "comm.send(step == 1 ? Object.new : buffer([step]), dest_rank: 1 - rank); comm.recv(buffer([0]), src_rank: 1 - rank).to_a"
          expect(pair.run("[1, 2, 3].map { |step| outcome { #{step} } }")).to all(match(only_errors))
        end

        it "gives no earlier step's message to a rank that has skipped its refused receive" do
          step = "tensor = step == 1 ? Object.new : buffer([step]); rank == 0 ? comm.send(tensor, dest_rank: 1) : comm.recv(tensor, src_rank: 0).to_a"
          expect(pair.run("[1, 2, 3].map { |step| outcome { #{step} } }").last).to match(only_errors)
        end

        it "goes on if each makes its receive all the same" do
          step = "outcome { comm.send(step.odd? ? Object.new : buffer([step]), dest_rank: 1 - rank) }
                  outcome { comm.recv(buffer([0]), src_rank: 1 - rank).to_a }"
          refused = have_raised("MismatchError", /refused the call/)
          expect(pair.run("[1, 2, 3, 4].map { |step| #{step} }")).to all(match([refused, [2], refused, [4]]))
        end
      end

      context "when a program skips the rest of a step after an error", :bad_input do
        # In each, rank 0 sends the step's number, and rank 1 returns what it has received. +bad+ spoils a tensor in the first step.
        { "a refused receive, before a barrier" => ["put; comm.barrier", "begin; get(bad); ensure; comm.barrier; end"],
          "a refused send, before a barrier" => ["begin; put; get; ensure; comm.barrier; end", "begin; put(bad); get; ensure; comm.barrier; end"],
          "a refused collective between the two ends" => ["put; roll_call", "comm.all_reduce(bad || buffer([1])); get"],
          "a refused group with the receive" => ["put; comm.group { roll_call }", "comm.group { comm.all_reduce(bad || buffer([1])); get }"],
          "a refused group of sends" => ["comm.group { put(bad); put }", "get; get"],
          "the first of two sends to a group" => ["put(bad); put", "comm.group { get; get }"],
          "a Work that only the receiver has dropped" => ["outcome { spoil&.wait }; put", "spoil; get"] }.each do |what, (sender, receiver)|
          it "gives no other step's message after #{what}" do
            pair = crew_of(2)
            results = pair.run(<<~RUBY).last
              def bad = (Object.new if @step == 1)
              def put(tensor = nil) = comm.send(tensor || buffer([@step]), dest_rank: 1 - rank)
              def get(tensor = nil) = comm.recv(tensor || buffer([0]), src_rank: 1 - rank)
              def spoil = (comm.all_reduce(buffer([0] * (1 + rank)), async: true) if @step == 1)
              def roll_call = comm.all_reduce(buffer([1]))
              (1..3).map { |step| outcome { @step = step; if rank.zero? then #{sender}; nil else (#{receiver}).to_a end } }
                    .tap { comm.abort! if rank == 1 }
            RUBY
            expect(results).to all(have_raised(/Error/)).and include(have_raised(/Error/, /was skipped/))
          end
        end
      end

      it "keeps a message through a collective that is refused and made again", :bad_input do
        expect(crew.run(<<~RUBY)).to eq([[2], [0], [1]])
          comm.send(buffer([rank]), dest_rank: (rank + 1) % 3)
          outcome { comm.all_reduce(rank.zero? ? Object.new : buffer([1])) }
          roll_call
          comm.recv(buffer([9]), src_rank: (rank - 1) % 3).to_a
        RUBY
      end

      it "pairs no later collective with one that a refused exchange has met", :bad_input do
        pair = crew_of(2)
        pair.start("comm.all_reduce(buffer([1])).to_a", on: [1])
        pair.try("comm.exchange(Object.new, to: 1, into: buffer([0]), from: 1)", on: [0])
        expect(pair.try("comm.all_reduce(buffer([20])).to_a", on: [0])).to all(have_raised("MismatchError", /message from rank 1/))
        expect(pair.outcomes(of: [1])).to all(have_raised("PeerLostError", ranks: [0]))
      end

      it "pairs no later exchange with one that a refused collective has met", :bad_input do
        pair = crew_of(2)
        pair.start("outcome { comm.all_reduce(Object.new) }; comm.exchange(buffer([20]), to: 1, into: buffer([0]), from: 1).to_a", on: [0])
        expect(pair.try("comm.exchange(buffer([1]), to: 0, into: buffer([0]), from: 0).to_a", on: [1]))
          .to all(have_raised("MismatchError", /first for a collective that it refused/))
        expect(pair.run("comm.ready?", on: [1])).to eq([false])
      end

      it "fails a send and its receive once each for the error of a dropped Work" do
        crew.run("work = comm.all_reduce(buffer([0] * (1 + rank)), async: true); sleep 0.01 until work.done?")
        step = "rank == 0 ? comm.send(buffer([step]), dest_rank: 1) : comm.recv(buffer([0]), src_rank: 0).to_a"
        expect(crew.run("[1, 2, 3].map { |step| outcome { #{step} } }", on: [0, 1]).last).to match([have_raised("MismatchError"), [2], [3]])
        crew.try("comm.destroy!", on: [2])
      end

      it "delivers a message whose sender has exited, and then names the sender" do
        pair = crew_of(2).tap { _1.run("roll_call") }
        pair.start("comm.send(C::Buffer.empty(1 << 21, device: comm.device).fill(7), dest_rank: 1); exit", on: [0])
        expect(pair.status_of(0)).to be_success
        receive = "C::Buffer.empty(1 << 21, device: comm.device).tap { comm.recv(_1, src_rank: 0) }.slice(99_999, 1).to_a"
        expect(pair.try(receive, on: [1]) + pair.try(receive, on: [1])).to match([[7], have_raised("PeerLostError", ranks: [0])])
      end
    end
  end
end
