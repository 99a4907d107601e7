# frozen_string_literal: true

RSpec.describe "GPU ranks" do
  Helpers::GPU_MODES.each do |mode|
    context "with #{mode.name}", mode.metadata do
      let(:comm) { communicator(4) }
      let(:given) { rows(4, 1001) }
      let(:tensors) { comm.buffers(given) }

      # Loading a module or allocating may wait for the whole GPU, so that happens before a stream is held.
      def warm_up(comm, **options)
        comm.all_reduce(comm.buffers(rows(comm.size, 1001)), **options)
        comm.barrier
      end

      Helpers::ALGORITHMS.each do |algorithm|
        it "reduces and gathers another library's memory by #{algorithm}", :memcheck do
          foreign = given.zip(comm.devices).map { |row, device| Cuda::Tensor.new(row, device) }
          shards = comm.reduce_scatter(foreign, algorithm:)
          expect(values(comm.all_reduce(foreign, algorithm:))).to all(eq(sum_of(given)))
          expect(values(comm.all_gather(shards, into: foreign, algorithm:))).to all(eq(sum_of(given)))
        ensure
          foreign&.each(&:free)
        end

        it "returns before a busy stream has run its #{algorithm} call" do
          warm_up(comm, algorithm:)
          stream = C::Stream.new(device: 0)
          tensors.size
          Cuda.holding(stream.handle) do
            Timeout.timeout(5) { comm.all_reduce_async(tensors, stream:, algorithm:) }
            expect(stream).not_to be_completed
          end
          stream.synchronize
          expect(values(tensors)).to all(eq(sum_of(given)))
        end

        it "queues a repeated #{algorithm} call behind a busy stream, and runs it as often as it was made" do
          stream = C::Stream.new(device: 0)
          [0, 12].each do |practice|
            ones = comm.buffers([[1] * 1001] * 4)
            warm_up(comm, algorithm:)
            practice.times { |round| comm.all_reduce(ones, algorithm:, stream: (stream if round.odd?)).then { stream.synchronize } }
            Cuda.holding(stream.handle) { Timeout.timeout(5) { 9.times { comm.all_reduce(ones, stream:, algorithm:) } } }
            expect(values(comm.all_reduce(ones, algorithm:)).flatten.uniq).to eq([4.0**(practice + 10)])
          end
        end

        it "reduces more than 2^32 elements by #{algorithm}", :real_gpu, :slow do
          pair = communicator(2)
          huge = pair.devices.map.with_index { |device, rank| C::Buffer.empty((2**32) + 21, dtype: :uint8, device:).fill(rank + 1) }
          marks = [0, (2**31) - 1, 2**31, (2**32) - 1, 2**32, (2**32) + 20]
          marks.each_with_index { |at, index| huge[1].slice(at, 1).fill(10 + index) }
          pair.all_reduce(huge, algorithm:)
          expect(huge.map { |buffer| marks.flat_map { buffer.slice(_1, 1).to_a } }).to all(eq([*11..16]))
          expect(huge.flat_map { _1.slice((2**32) + 1, 19).to_a + _1.slice(3 << 30, 99).to_a }).to all(eq(3))
        ensure
          huge&.each(&:free)
        end

        it "allocates nothing in a repeated #{algorithm} call" do
          comm.reduce(tensors, algorithm:)
          GC.start
          before = C.memory_usage(0)
          20.times { |round| comm.reduce(tensors.map { _1.slice(round, 900) }, algorithm:) }
          expect(C.memory_usage(0)).to eq(before)
        end
      end

      it "comes after what is queued on each rank's own stream" do
        warm_up(comm)
        streams = comm.devices.map { Cuda.non_blocking_stream(_1) }
        last = tensors.last
        Cuda.holding(streams.last, last.device) do
          Cuda.on(last.device) { Cuda.call(:cuMemsetD32Async, last.address, [1000].pack("f").unpack1("L"), 1001, streams.last) }
          comm.all_reduce(tensors, stream: streams)
          sleep 0.02
        end
        Cuda.on(0) { Cuda.call(:cuStreamSynchronize, streams.first) }
        expect(tensors.first.to_a).to eq(sum_of(given.first(3)).map { _1 + 1000 })
      end

      it "takes calls in the order they are made, whatever their streams" do
        warm_up(comm)
        slow, fast = Array.new(2) { Cuda.non_blocking_stream }
        comm.broadcast!(comm.buffers(given), root: 1)
        tensors.size
        Cuda.holding(slow) do
          comm.broadcast!(tensors, root: 1, stream: slow)
          comm.all_reduce(tensors, stream: duck(handle: FFI::Pointer.new(fast)))
          sleep 0.02
        end
        comm.barrier
        expect(values(tensors)).to all(eq(given[1].map { _1 * 4 }))
      end

      it "comes after the default stream, and lets other threads run while it waits" do
        warm_up(comm)
        tensors.size
        Cuda.holding(0) do |release|
          Cuda.on(0) { Cuda.call(:cuMemsetD32Async, tensors[0].address, 0, 1001, 0) }
          Thread.new { sleep(0.05) && release.call }
          comm.all_reduce(tensors)
        end
        expect(values(tensors)).to all(eq(sum_of(given.drop(1))))
      end

      it "keeps a queued call's tensors, though they are freed and the communicator is dropped" do
        warm_up(comm)
        stream = C::Stream.new(device: 0)
        result = tensors.first
        Cuda.holding(stream.handle) do
          comm.all_reduce(tensors, stream:)
          addresses = tensors.drop(1).map(&:address)
          tensors.drop(1).each(&:free)
          expect(Array.new(8) { C::Buffer.empty(1001, device: 0).address } & addresses).to be_empty
        end
        stream.synchronize
        expect(result.to_a).to eq(sum_of(given))
      end

      it "times out, names the ranks, and works again after destroy! and initialize!" do
        warm_up(communicator(2))
        hasty = communicator(2, timeout: 1)
        warm_up(hasty)
        pair = hasty.buffers(rows(2, 1001))
        Cuda.holding(0) do
          expect { hasty.all_reduce(pair) }.to raise_error(C::TimeoutError) { |error| expect(error.ranks).to include(0) }
          expect { hasty.barrier }.to raise_error(C::CommunicatorError, /destroy!/)
          hasty.destroy!
        end
        expect(values(hasty.initialize!.all_reduce(hasty.buffers([[1], [2]])))).to eq([[3], [3]])
      end

      it "ends a barrier's wait for a busy GPU at the barrier's own timeout" do
        warm_up(comm)
        Cuda.holding(0) { expect { comm.barrier(timeout: 0.1) }.to raise_error(C::TimeoutError, /after 0.1 s/) }
      end

      it "can be interrupted while it waits, and not by a trapped signal" do
        warm_up(comm)
        tensors.size
        before = trap("USR1") { nil }
        Cuda.holding(0) do |release|
          Thread.new { 3.times { sleep(0.02) && Process.kill("USR1", Process.pid) } && release.call }
          comm.all_reduce(tensors)
        end
        expect(values(tensors)).to all(eq(sum_of(given)))
        Cuda.holding(0) { expect { Timeout.timeout(0.05) { comm.all_reduce(tensors) } }.to raise_error(Timeout::Error) }
        expect { comm.all_reduce(tensors) }.to raise_error(C::CommunicatorError, /interrupted/)
      ensure
        trap("USR1", before)
      end

      it "lets two communicators queue spinning kernels on their own streams" do
        jobs = Array.new(2) do
          other = communicator(4)
          [other, C::Stream.new(device: 0), other.devices.map { |device| C::Buffer.empty(4 << 20, device:).fill(1) }]
        end
        10.times { jobs.each { |other, stream, big| other.all_reduce(big, stream:, algorithm: :ring) } }
        expect(jobs.map { |_, stream, big| stream.synchronize && big.last.slice((4 << 20) - 1, 1).to_a }).to all(eq([4**10]))
      end

      it "leaves the thread's current context as it found it" do
        thread = Thread.new do
          Cuda.call(:cuCtxSetCurrent, 0) # Ruby reuses native threads, and with them the context that an earlier one has set.
          comm.all_reduce(tensors, algorithm: :ring) && Cuda.fetch(:cuCtxGetCurrent)
        end
        expect(thread.value).to eq(0)
      end
    end
  end

  context "with one GPU isolated by streams", Helpers::MODES[3].metadata do
    it "raises from Stream#synchronize, naming the late rank, when a kernel's wait runs out" do
      comm = communicator(2, timeout: 1)
      tensors = comm.all_reduce(comm.buffers([[1], [2]]))
      streams = Array.new(2) { C::Stream.new(device: 0) }
      Cuda.holding(streams.last.handle) do
        work = comm.all_reduce(tensors, stream: streams, async: true)
        eventually(within: 30) { work.done? }
      end
      expect { streams.first.synchronize }.to raise_error(C::TimeoutError) { |error| expect(error.ranks).to eq([1]) }
      expect { comm.all_reduce(tensors) }.to raise_error(C::TimeoutError)
    end
  end

  context "with one GPU", Helpers::MODES[2].metadata do
    it "asks the driver where a raw pointer lives, and how far its allocation goes", :bad_input do
      foreign = Cuda::Tensor.new([1, 2, 3], 0)
      expect(C::Buffer.wrap(foreign.data_ptr + 4, nbytes: 8)).to have_attributes(device: 0, to_a: [2, 3])
      expect { C::Buffer.wrap(foreign.data_ptr + 4, nbytes: 12) }.to raise_error(ArgumentError, /ends after 8/)
      foreign.free
      expect { C::Buffer.wrap(foreign.data_ptr, nbytes: 4).to_a }.to raise_error(ArgumentError, /freed/)
    end

    it "refuses an address that is not aligned for its element", :bad_input do
      comm = communicator(2)
      odd = comm.buffers(rows(2, 4)).map { duck(ptr: _1.address + 2, nbytes: 8) }
      expect { comm.all_reduce(odd) }.to raise_error(ArgumentError, /not aligned/)
    end

    it "moves on a held stream at once, and can be interrupted while it waits to load a kernel or release memory" do
      expect(script_output(<<~RUBY)).to eq("Timeout::Error\nTimeout::Error\n[[1], [2]]\n")
        %w[ffi timeout ignis-collective #{__dir__}/support/cuda].each { require _1 }
        comm = Ignis::Collective::Communicator.open(gpu_ids: [0, 0])
        tensors = comm.buffers([[1], [2]], dtype: :int32) # A self-test has loaded the kernels of float32.
        stream = Ignis::Collective::Stream.new
        gathered = Cuda.holding(stream.handle) do
          Thread.new { sleep(20) && exit!(1) }
          Ignis::Collective::Buffer.empty(1 << 24, device: 0).free
          [-> { comm.all_reduce(tensors, stream:) }, -> { Ignis::Collective.release_memory }].each do |call|
            Timeout.timeout(0.1) { call.call }
          rescue Timeout::Error => e
            p e.class
          end
          comm.all_gather(tensors, stream:)
        end
        p gathered.last.map(&:to_a)
      RUBY
    end

    it "raises in a forked child" do
      comm = communicator(2)
      tensors = comm.buffers([[1], [2]])
      expect(in_child { comm.all_reduce(tensors) }).to match(/CommunicatorError.*forked/)
      expect(in_child { C::Buffer.zeros(1, device: 0) }).to match(/forked/)
    end
  end
end
