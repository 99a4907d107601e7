# frozen_string_literal: true

RSpec.describe "CUDA graphs between processes", :nvidia do
  # Gives each process two tensors that hold its rank plus one, and a graph that sums each: as packets, and as tiles.
  def capturing(crew)
    crew.run(<<~RUBY)
      @stream = C::Stream.new(device: comm.device)
      @tensors = [100, 17_000].map { foreign([rank + 1] * _1) }
      @graphs = @tensors.map { |tensor| @stream.capture { comm.all_reduce(tensor, stream: @stream) } }
      def contents = @tensors.map { _1.to_a.uniq }
    RUBY
    crew
  end

  Helpers::SLOT_MODES.each do |mode|
    context "with #{mode.name}", mode.metadata do
      let(:crew) { standing_crew(3) }

      it "runs nothing in a capture, and mixes replays with plain calls on the same tensors" do
        expect(capturing(crew).run("contents")).to eq([[[1], [1]], [[2], [2]], [[3], [3]]])
        expect(crew.run(<<~RUBY)).to all(eq([[162], [162]]))
          @graphs.each(&:replay)
          @tensors.zip(%i[auto ring]) { |tensor, algorithm| comm.all_reduce(tensor, algorithm:, stream: @stream) }
          2.times { @graphs.each(&:replay) }
          @stream.synchronize
          contents
        RUBY
      end

      it "replays every collective on what the tensors hold by then" do
        expect(crew.run(<<~RUBY)).to all(all(be_empty))
          stream, all = C::Stream.new(device: comm.device), [101, 17_000].map { Repertoire.new(comm, _1, lead: rank) }
          graph = stream.capture { all.each { _1.make(stream:) } }
          [1, 2].flat_map { |round| all.each { _1.fill(round) }.tap { graph.replay.stream.synchronize }.map(&:wrong) }
        RUBY
      end

      it "replays a group, and more tensors than travel with a launch, between plain calls of that shape" do
        expect(crew.run(<<~RUBY)).to all(eq([[], [18], [54]]))
          stream, grouped = C::Stream.new(device: comm.device), Repertoire.new(comm, 100).fill(0)
          wholes = Array.new(2) { C::Buffer.wrap(foreign([rank + 1] * 900)) }
          captured, plain = wholes.map { |whole| Array.new(300) { whole.slice(3 * _1, 3) } }
          comm.all_reduce_many(plain)
          graphs = [stream.capture { comm.all_reduce_many(captured, stream:) }, stream.capture { comm.group { grouped.make(stream:) } }]
          2.times { graphs.first.replay && comm.all_reduce_many(plain, stream:) }
          graphs.last.replay.stream.synchronize
          [grouped.wrong, *wholes.map { _1.to_a.uniq }]
        RUBY
      end

      it "replays a call on long Buffers that it has made before" do
        expect(crew.run(<<~RUBY)).to all(eq([18.0].pack("f").unpack("l")))
          stream, tensor = C::Stream.new(device: comm.device), C::Buffer.empty(1 << 20, device: comm.device).fill(rank + 1)
          comm.all_reduce(tensor, stream:)
          stream.capture { comm.all_reduce(tensor, stream:) }.replay.stream.synchronize
          distinct(tensor)
        RUBY
      end

      it "keeps replays and plain calls on other streams out of each other's slots" do
        expect(capturing(crew).run(<<~RUBY)).to all(eq([[54], [54], [54]]))
          others = Array.new(2) { C::Stream.new(device: comm.device) }
          @tensors << foreign([rank + 1] * 200)
          3.times { @graphs.zip(others) { |graph, stream| graph.replay(stream:) }.then { comm.all_reduce(@tensors.last, stream: @stream) } }
          [@stream, *others].each(&:synchronize)
          contents
        RUBY
      end

      it "raises everywhere if only some capture, and changes nothing" do
        capturing(crew).run("comm.all_reduce(@tensors.first, op: :max); nil")
        expect(crew.try(<<~RUBY)).to all(have_raised("MismatchError"))
          call = -> { comm.all_reduce(@tensors.first, op: :max, stream: @stream) }
          (rank == 1 ? @stream.capture { call.call } : call.call) && nil
        RUBY
        expect(crew.run("@graphs.first.replay.stream.synchronize; [contents.first, roll_call]")).to all(eq([[9], 6]))
      end

      it "refuses other algorithms and new results, and the capture goes on", :bad_input do
        expect(capturing(crew).run(<<~RUBY)).to all(eq([["CaptureError"] * 3, [6]]))
          tensor, errors = @tensors.first, nil
          graph = @stream.capture do
            errors = [*%i[ring tree].map { |algorithm| outcome { comm.all_reduce(tensor, algorithm:, stream: @stream) } },
                      outcome { comm.all_gather(tensor, stream: @stream) }]
            comm.all_reduce(tensor, stream: @stream)
          end
          graph.replay.stream.synchronize
          [errors.map(&:name), contents.first]
        RUBY
      end

      it "raises and writes no tensor if the replays come in different orders, and shrinks" do
        expect(capturing(crew).try("@graphs.rotate(rank == 1 ? 1 : 0).each(&:replay); @stream.synchronize; nil"))
          .to all(have_raised("MismatchError", /same order/))
        expect(crew.run("contents")).to eq([[[1], [1]], [[2], [2]], [[3], [3]]])
        expect(capturing(crew.tap { _1.run("@comm = comm.shrink; nil") }).run("@graphs.each(&:replay); @stream.synchronize; contents"))
          .to all(eq([[6], [6]]))
      end

      it "tells apart the replays of two graphs whose calls have one shape" do
        capturing(crew).run("@tensors[1] = foreign([10] * 100); @graphs[1] = @stream.capture { comm.all_reduce(@tensors[1], stream: @stream) }; nil")
        expect(crew.try("@graphs.rotate(rank == 1 ? 1 : 0).each(&:replay); @stream.synchronize; contents")).to all(have_raised("MismatchError"))
      end

      it "names a process that never replays, and shrinks" do
        # The kernels' first use must not count towards the timeout.
        capturing(crew).run("reopen(timeout: 1)")
        expect(capturing(crew).try("@graphs[1].replay.stream.synchronize; nil", on: [0, 2])).to all(have_raised("TimeoutError", ranks: [1]))
        expect(crew.run("[contents.last, roll_call(@comm = comm.shrink)]")).to eq([[[1], 6], [[2], 6], [[3], 6]])
      end

      it "names a process that has destroyed its communicator and its graphs" do
        capturing(crew).run("@graphs.each(&:destroy!); comm.destroy!; GC.start; C.release_memory", on: [1])
        started = Crew.now
        expect(crew.try("@graphs.each(&:replay); @stream.synchronize; nil", on: [0, 2]))
          .to all(have_raised("PeerLostError", ranks: [1], time: be < started + 1))
        expect(crew.run("[contents, roll_call(@comm = comm.shrink)]", on: [0, 2])).to eq([[[[1], [1]], 4], [[[3], [3]], 4]])
      end

      it "finishes a replay that a process has queued before its destroy!, as it does a plain call" do
        capturing(crew).start_waiting("@graphs.last.replay; comm.destroy!; @stream.synchronize; contents.last", on: [1])
        expect(crew.try("@graphs.last.replay.stream.synchronize; contents.last", on: [0, 2]) + crew.outcomes(of: [1])).to all(eq([6]))
      end

      it "names a process that is killed while replays wait for it, and shrinks", :kills do
        crew = capturing(crew_of(3))
        crew.run("@graphs.reverse.each(&:replay); nil", on: [1, 2])
        killed = crew.signal("KILL", 0)
        expect(crew.try("@stream.synchronize; nil", on: [1, 2])).to all(have_raised("PeerLostError", ranks: [0], time: be < killed + 1))
        expect(crew.run(<<~RUBY, on: [1, 2])).to eq([[[5], [2]], [[5], [3]]])
          rest = comm.shrink
          @stream.capture { rest.all_reduce(@tensors.first, stream: @stream) }.replay.stream.synchronize
          contents
        RUBY
      end
    end
  end
end
