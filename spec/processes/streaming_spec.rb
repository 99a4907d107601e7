# frozen_string_literal: true

# Whether a plain message is streamed depends on when its two ends arrive. In a graph it always is.
RSpec.describe "Messages through slots" do
  def prepared(crew)
    crew.run(<<~RUBY)
      @stream = C::Stream.new(device: comm.device)
      def after = (rank + 1) % 3
      def before = (rank - 1) % 3
      def pass(sent, into) = comm.exchange(sent, to: after, into:, from: before, stream: @stream)
      def bytes(binary) = C::Buffer.wrap(foreign([0] * ((binary.size / 4) + 1)), dtype: :uint8, nbytes: binary.size).copy_from(binary)
      @sent, @received = [rank + 1, 0].map { foreign([_1] * 50_000) }
      roll_call
    RUBY
    crew
  end

  Helpers::SLOT_MODES.each do |mode|
    context "with #{mode.name}", mode.metadata do
      let(:crew) { prepared(standing_crew(3)) }

      it "replays messages of any length and alignment, and writes nothing beside them", :memcheck, :nvidia do
        expect(crew.run(<<~RUBY)).to all(all(be(true)))
          [0, 1, 17, 7168, 7169, 500_003, 2_100_000].flat_map do |size|
            sent, whole = bytes("\\0" * (size + 3)).slice(rank, size), bytes("x" * (size + 9))
            graph = @stream.capture { pass(sent, whole.slice(4 * rank, size)) }
            [0, 3].map do |round|
              sent.copy_from(Random.new(round + rank).bytes(size))
              graph.replay.stream.synchronize
              whole.to_binary == ("x" * 4 * rank) + Random.new(round + before).bytes(size) + ("x" * (9 - (4 * rank)))
            end
          end
        RUBY
      end

      it "replays a group with several messages a pair, in tiny tiles", :nvidia do
        expect(crew.run(<<~RUBY)).to all(all(be(true)))
          comm.destroy!
          @comm = with_env("IGNIS_TILE_BYTES" => "16") { open_communicator }
          content = ->(from, size) { Random.new(from + size).bytes(size) }
          sent, received = [rank, 9].map { |from| [30_001, 0, 5, 20_000].map { bytes(content[from, _1]) } }
          graph = @stream.capture do
            comm.group { sent.zip(received) { |one, into| pass(one, into) } }
          end
          2.times { graph.replay }
          @stream.synchronize
          received.map { _1.to_binary == content[before, _1.size] }
        RUBY
      end

      it "keeps the order of streamed and copied messages, however the ranks lag" do
        expect(crew.run(<<~RUBY)).to all(eq([]))
          common, own = Random.new(1), Random.new(rank)
          steps = Array.new(60) { |step| [step, -1].map { buffer([_1] * [1, 300, 9000][step % 3]) } }
          steps.each do |sent, into|
            sleep own.rand(0.002) if own.rand(4).zero?
            case common.rand(4)
            when 0 then comm.send(sent, dest_rank: after, stream: @stream).then { comm.recv(into, src_rank: before, stream: @stream) }
            when 1 then comm.exchange(sent, to: after, into:, from: before)
            else pass(sent, into)
            end
          end
          @stream.synchronize
          steps.each_index.reject { steps[_1].last.to_a.uniq == [_1] }
        RUBY
      end

      it "orders replays with copied messages on another stream, and after an asynchronous call", :nvidia do
        expect(crew.run(<<~RUBY)).to eq([2, 3, 1].map { [[_1], [_1], [6]] })
          held, third = Cuda.non_blocking_stream(comm.device), foreign([0] * 50_000)
          graph, other = @stream.capture { pass(@sent, @received) }, Cuda.non_blocking_stream(comm.device)
          copy = ->(sent, into, stream) { comm.send(sent, dest_rank: after, stream:).then { comm.recv(into, src_rank: before, stream:) } }
          late = ->(&work) { Cuda.holding(held, comm.device) { |release| Thread.new { sleep(0.1).then { release.call } }.tap { work.call }.join } }
          late.call { graph.replay(stream: held).then { copy.call(@received, third, other) } }
          comm.barrier
          results = [third.to_a.uniq]

          C::Buffer.wrap(third).fill(rank + 1)
          late.call { copy.call(third, @sent, held).then { graph.replay(stream: other) } }
          comm.barrier
          results << @received.to_a.uniq

          sleep 0.1 if rank == 1
          work = comm.all_reduce(third, into: @sent, async: rank == 0)
          graph.replay.stream.synchronize
          work.wait if rank == 0
          results << @received.to_a.uniq
        RUBY
      end

      it "lets a rank with no message in a captured group pass", :nvidia do
        expect(crew.run(<<~RUBY)).to eq([[2], [1], [0]])
          graph = @stream.capture { comm.group { comm.exchange(@sent, to: 1 - rank, into: @received, from: 1 - rank, stream: @stream) if rank < 2 } }
          graph.replay.stream.synchronize
          @received.to_a.uniq
        RUBY
      end

      it "raises nothing for replays that have ended well, when their communicator shrinks later", :nvidia do
        crew.run("@graph = @stream.capture { pass(@sent, @received) }; @graph.replay.stream.synchronize; roll_call")
        expect(crew.run("sleep 0.1 * rank; roll_call(@comm = comm.shrink).tap { @stream.synchronize }")).to all(eq(6))
      end

      it "returns from an exchange whose receiver first waits for a later call" do
        expect(crew.run(<<~RUBY)).to eq([[3], [1], [0]])
          comm.exchange(@sent, to: 1, into: @received, from: 2) if rank == 0
          comm.send(@sent, dest_rank: 0) if rank == 2
          comm.barrier
          comm.recv(@received, src_rank: 0) if rank == 1
          @received.to_a.uniq
        RUBY
      end

      it "writes none of a group's outputs if one sender's size is wrong, and goes on" do
        outcomes = crew.run(<<~RUBY).first
          Array.new(20) do |step|
            own, outputs = buffer([rank] * (rank == 2 && step < 19 ? 9 : 8)), Array.new(2) { buffer([7] * 8) }
            comm.barrier
            next comm.send_recv(own, src_rank: rank, dst_buffer: nil, dst_rank: 0) if rank > 0

            [outcome { comm.group { outputs.each_with_index { comm.recv(_1, src_rank: _2 + 1) } } && nil }&.name, values(outputs).flatten.uniq]
          end
        RUBY
        expect(outcomes).to eq(([["MismatchError", [7]]] * 19) << [nil, [1, 2]])
      end

      it "refuses to capture a lone message, one to itself or too many, and the capture goes on", :bad_input, :nvidia do
        expect(crew.run(<<~RUBY)).to eq([3, 1, 2].map { [["CaptureError"] * 3, [_1]] })
          pairs, errors = Array.new(13) { Array.new(2) { buffer([0]) } }, nil
          graph = @stream.capture do
            errors = [outcome { comm.recv(@received, src_rank: before, stream: @stream) },
                      outcome { comm.exchange(@sent, to: rank, into: @received, from: rank, stream: @stream) },
                      outcome { comm.group { pairs.each { pass(*_1) } } }]
            pass(@sent, @received)
          end
          graph.replay.stream.synchronize
          [errors.map(&:name), @received.to_a.uniq]
        RUBY
      end

      { "only some capture" => "rank == 1 ? pass(@sent, @received) : @stream.capture { pass(@sent, @received) }",
        "the sizes in a capture differ" => "into = rank == 1 ? buffer([0]) : @received; @stream.capture { pass(@sent, into) }",
        "only the receiver refuses" => "many = ->(&call) { comm.group { Array.new(13, &call) } }; outcome { @stream.capture { many.call { " \
                                       "rank > 0 ? comm.send(@sent, dest_rank: 0, stream: @stream) : " \
                                       "[1, 2].each { comm.recv(@outputs.pop, src_rank: _1, stream: @stream) } } } }",
        "a capture meets a collective" => "rank == 1 ? comm.barrier : @stream.capture { pass(@sent, @received) }" }.each do |what, code|
        it "fails the communicator if #{what}, and shrinks", :nvidia do
          crew.run("@outputs = Array.new(26) { buffer([0] * 50_000) }; nil")
          expect(crew.try("#{code}; comm.barrier")).to all(have_raised(/Mismatch|PeerLost/, /graph|captures/))
          expect(crew.run("[@received.to_a.uniq, roll_call(@comm = comm.shrink)]")).to all(eq([[0], 6]))
        end
      end

      it "raises and writes nothing if two ends replay their messages in different orders", :nvidia do
        crew.run("@graphs = Array.new(2) { @stream.capture { pass(@sent, @received) } }; nil")
        expect(crew.try("@graphs.rotate(rank == 1 ? 1 : 0).each(&:replay); @stream.synchronize; comm.barrier"))
          .to all(have_raised("MismatchError", /same order/))
        expect(crew.run("@received.to_a.uniq", on: [1, 2])).to all(eq([0]))
      end

      it "names a process that never replays its message", :nvidia do
        crew.run("reopen(timeout: 1); @graph = @stream.capture { pass(@sent, @received) }; nil")
        expect(crew.try("@graph.replay.stream.synchronize; nil", on: [1])).to all(have_raised("TimeoutError", ranks: [0]))
      end

      it "never passes on what a replay has failed to receive", :nvidia do
        crew.run(<<~RUBY)
          @graph = @stream.capture { comm.send_recv(@sent, src_rank: 0, dst_buffer: @received, dst_rank: 1, stream: @stream) } if rank < 2
          nil
        RUBY
        crew.start_waiting("@graph.replay; comm.send(@received, dest_rank: 2, stream: @stream); @stream.synchronize; nil", on: [1])
        crew.start_waiting("comm.recv(@received, src_rank: 1); nil", on: [2])
        crew.run("@graph.destroy!; comm.destroy!", on: [0])
        expect(crew.outcomes(of: [1, 2])).to all(have_raised("PeerLostError", ranks: [0]))
      end

      it "ends a launch within a second if its sender is killed, and shrinks", :kills, :nvidia do
        crew = prepared(crew_of(3))
        crew.run("@graph = @stream.capture { pass(@sent, @received) }; nil")
        crew.run("@graph.replay; nil", on: [1, 2])
        killed = crew.signal("KILL", 0)
        expect(crew.try("@stream.synchronize; comm.barrier", on: [1, 2])).to all(have_raised("PeerLostError", ranks: [0], time: be < killed + 1))
        expect(crew.run("roll_call(comm.shrink)", on: [1, 2])).to eq([5, 5])
      end
    end
  end
end
