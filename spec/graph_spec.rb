# frozen_string_literal: true

RSpec.describe "CUDA graphs", :nvidia do
  let(:comm) { communicator(4) }
  let(:stream) { C::Stream.new(device: 0) }

  def refill(tensors, round) = tensors.each_with_index { |tensor, rank| tensor.copy_from(numbers(rank + round, tensor.size)) }
  def sums(round, count) = sum_of(Array.new(4) { numbers(_1 + round, count) })

  def held?(address)
    C::Buffer.wrap(address, nbytes: 4).is_a?(C::Buffer)
  rescue ArgumentError
    false
  end

  Helpers::GPU_MODES.reject { _1.isolate == "contexts" }.each do |mode|
    context "with #{mode.name}", mode.metadata do
      Helpers::ALGORITHMS.each do |algorithm|
        it "runs nothing in a capture, and gives each replay its own result by #{algorithm}", :memcheck do
          tensors = comm.buffers(rows(4, 5001))
          graph = stream.capture { comm.all_reduce(tensors, algorithm:, stream:) }
          expect(values(tensors)).to eq(rows(4, 5001))
          1.upto(3) do |round|
            refill(tensors, round)
            graph.replay.stream.synchronize
            expect(values(tensors)).to all(eq(sums(round, 5001)))
            expect(values(comm.all_reduce(refill(tensors, -round), algorithm:))).to all(eq(sums(-round, 5001)))
          end
        end
      end

      it "replays on eight ranks" do
        eight = communicator(8, timeout: 5)
        tensors = eight.buffers(rows(8, 100_000))
        graph = stream.capture { Helpers::ALGORITHMS.each { eight.all_reduce(tensors, op: :max, algorithm: _1, stream: [stream] * 8) } }
        3.times { graph.replay }
        expect(stream.synchronize && values(tensors).uniq).to eq([rows(8, 100_000).transpose.map(&:max)])
      end

      it "captures every call that is given its outputs, in order" do
        tensors, wholes, received, swapped = Array.new(4) { comm.buffers(rows(4, 8)) }
        shards = comm.buffers(rows(4, 2))
        pieces = ->(list) { list.map { |tensor| Array.new(4) { tensor.slice(2 * _1, 2) } } }
        graph = stream.capture do
          comm.all_gather(comm.reduce_scatter(tensors, into: shards, scale: 2, stream:), into: wholes, algorithm: :ring, stream:)
          comm.broadcast!(comm.reduce(wholes, root: 2, stream:) && wholes, root: 2, stream:)
          comm.exchange(wholes, to: [1, 2, 3, 0], into: received, from: [3, 0, 1, 2], stream:)
          comm.all_to_all(pieces[received], pieces[swapped], stream:)
        end
        2.times do |round|
          refill(tensors, round) && graph.replay
          expect(values(swapped)).to eq(sums(round, 8).map { 8 * _1 }.each_slice(2).map { _1 * 4 })
        end
      end

      it "captures more tensors than travel with a launch, and leaves the plain call working" do
        lists = Array.new(300) { comm.buffers(rows(4, 3)) }.transpose
        graph = stream.capture { comm.all_reduce_many(lists, stream:) }
        comm.all_reduce_many(lists)
        graph.replay
        expect(values(lists).flatten(1).uniq).to eq([sum_of(rows(4, 3)).map { 4 * _1 }])
      end

      it "keeps replays and plain calls on other streams out of each other's flags and scratch" do
        one, two, three = Array.new(3) { comm.buffers([[1] * 200_000] * 4) }
        others = Array.new(2) { C::Stream.new(device: 0) }
        graphs = [one, two].map { |tensors| stream.capture { 3.times { comm.all_reduce(tensors, op: :avg, algorithm: :tree, stream:) } } }
        20.times { graphs.zip(others) { |graph, on| graph.replay(stream: on) } && comm.all_reduce(three, op: :avg, algorithm: :tree, stream:) }
        [stream, *others].each(&:synchronize)
        expect(values(one + two + three).flatten.uniq).to eq([1])
      end

      it "takes part in another library's capture in the strictest mode, with kernels that are not loaded yet" do
        tensors = comm.buffers([[1, 2]] * 4, dtype: :uint16)
        handle = Cuda.non_blocking_stream
        replay = Cuda.capture(handle) { %i[direct ring].each { comm.all_reduce(tensors, algorithm: _1, stream: handle) } }
        2.times { replay.call }
        expect(values(tensors)).to all(eq([256, 512]))
      end

      it "holds its tensors and its communicator's memory until it is destroyed" do
        tensors = comm.buffers([[1] * 100_000] * 4)
        addresses = tensors.drop(1).map(&:address)
        graph = stream.capture { comm.all_reduce(tensors, algorithm: :ring, stream:) }
        comm.destroy!
        tensors.drop(1).each(&:free)
        expect([graph.replay && tensors.first.to_a.uniq, addresses.map { held?(_1) }]).to eq([[4], [true] * 3])
        graph.destroy!
        eventually(within: 10) { addresses.none? { held?(_1) } }
        expect { graph.replay }.to raise_error(ArgumentError, /destroyed/)
      end
    end
  end

  context "with one GPU", Helpers::GPU_MODES.first.metadata do
    let(:tensors) { comm.buffers(rows(4, 4)) }

    it "refuses what must allocate or needs the host, and the capture goes on", :bad_input do
      given = tensors
      allocating = [[:all_gather, given], [:reduce_scatter, given], [:broadcast, given.first], [:gather, given], [:scatter, given]]
      graph = stream.capture do
        allocating.each { |call, input| expect { comm.public_send(call, input, stream:) }.to raise_error(C::CaptureError, /must allocate/) }
        [-> { comm.barrier(stream:) }, -> { comm.barrier }, -> { comm.all_reduce(given) }, -> { comm.all_reduce(given, stream:, async: true) },
         -> { comm.send(given.first, dest_rank: 1, stream:) }, -> { given.first.to_a }, -> { stream.synchronize }, -> { C.release_memory }]
          .each { expect(&_1).to raise_error(C::CaptureError, /host/) }
        [-> { stream.capture { nil } }, -> { stream.destroy! }].each { expect(&_1).to raise_error(C::CaptureError, /capturing/) }
        comm.all_reduce(given, stream:)
      end
      expect(graph.replay && values(given)).to all(eq(sum_of(rows(4, 4))))
    end

    it "refuses in another library's capture without spoiling it", :bad_input do
      given = tensors
      handle = Cuda.non_blocking_stream
      replay = Cuda.capture(handle) do
        expect { comm.broadcast(given.first, stream: handle) }.to raise_error(C::CaptureError)
        expect { comm.all_reduce(given, stream: [handle, handle, handle, stream]) }.to raise_error(C::CaptureError, /one graph, or none/)
        comm.all_reduce(given, op: :max, stream: handle)
      end
      expect(replay.call && values(given)).to all(eq(rows(4, 4).transpose.map(&:max)))
    end

    it "ends the capture when the block raises" do
      given = tensors
      expect { stream.capture { comm.all_reduce(given, stream:) && raise("stop") } }.to raise_error("stop")
      expect(values(comm.all_reduce(given, stream:))).to all(eq(sum_of(rows(4, 4))))
    end

    it "refuses ranks that are staged through the host", :bad_input do
      staged = communicator(2, env: { "IGNIS_ISOLATE" => "contexts" })
      given = staged.buffers([[1], [2]])
      expect { stream.capture { staged.all_reduce(given, stream:) } }.to raise_error(C::CaptureError, /staged through the host/)
      expect(values(staged.all_reduce(given))).to all(eq([3]))
    end

    it "refuses a call between processes that needs the host, and tells the others" do
      crew = standing_crew(3)
      outcomes = crew.try(<<~RUBY)
        tensor = buffer([1])
        rank == 1 ? C::Stream.new.capture { comm.all_reduce(tensor, algorithm: :ring, stream: _1) } : comm.all_reduce(tensor)
      RUBY
      mismatch = have_raised("MismatchError")
      expect(outcomes).to match([mismatch, have_raised("CaptureError", /meet on the host|only algorithm: :auto/), mismatch])
      expect(crew.run("roll_call")).to all(eq(6))
    end
  end

  it "refuses a Stream on the host, and a capture with no block", :bad_input do
    expect { C::Stream.new(device: :cpu).capture { nil } }.to raise_error(C::CaptureError, /:cpu cannot capture/)
    expect { C::Stream.new(device: :cpu).capture }.to raise_error(ArgumentError, /needs a block/)
  end
end
