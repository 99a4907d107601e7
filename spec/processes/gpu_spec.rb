# frozen_string_literal: true

RSpec.describe "GPUs between processes" do
  Helpers::PROCESS_MODES.select { _1.gpus.positive? }.each do |mode|
    context "with #{mode.name}", mode.metadata do
      # A kernel's first use waits for the GPU, so each is used once before a stream is held.
      def warmed(crew)
        crew.run("@stream = C::Stream.new(device: comm.device); @tensor = comm.all_reduce(buffer([rank + 1] * 5000), op: :max); nil")
        crew
      end

      it "follows another library's tensor inside an allocation, and after its address comes back" do
        expect(standing_crew(3).run(<<~RUBY)).to all(eq([[[0, 3, 3, 0], [0, 6, 6, 0], [0, 9, 9, 0]], 1]))
          # A call's first use may allocate, and take the address.
          Cuda::Tensor.new([0, 0], comm.device).tap { comm.all_reduce(_1) }.free
          addresses = []
          results = Array.new(3) do |round|
            tensor = Cuda::Tensor.new([0, rank + round, rank + round, 0], comm.device)
            addresses << tensor.data_ptr
            comm.all_reduce(C::Buffer.wrap(tensor).slice(1, 2))
            tensor.to_a.tap { tensor.free }
          end
          [results, addresses.uniq.size]
        RUBY
      end

      it "follows a Buffer whose memory has gone back to the driver" do
        expect(standing_crew(3).run(<<~RUBY)).to all(eq([[3], [6], [9]]))
          Array.new(3) do |round|
            tensor = C::Buffer.empty(1 << 21, device: comm.device).fill(rank + round)
            comm.all_reduce(tensor).slice(1 << 20, 1).to_a.tap { tensor.free.then { C.release_memory } }
          end
        RUBY
      end

      it "gives memory back to the driver though another process has mapped it", :real_gpu, :slow do
        expect(standing_crew(3).run(<<~RUBY)).to all(be > 2 << 30)
          free = -> { Cuda.on(comm.device) { Cuda.fetch(:cuMemGetInfo_v2, FFI::MemoryPointer.new(:size_t)) } }
          tensor = comm.all_reduce(C::Buffer.zeros(1 << 28, device: comm.device))
          before = comm.barrier.then { free.call }.tap { comm.barrier }
          tensor.free.then { C.release_memory }
          50.times { sleep 0.05 if free.call - before <= 2 << 30 }
          (free.call - before).tap { comm.barrier }
        RUBY
      end

      it "queues calls on a stream that is held, and lets the others wait for it" do
        crew = warmed(standing_crew(3))
        expect(crew.run(<<~RUBY)).to all(eq([27]))
          next_calls = -> { 2.times { comm.all_reduce(@tensor, stream: (@stream unless rank == 2)) } }
          if rank == 1
            Cuda.holding(@stream.handle, comm.device) { comm.all_reduce(@tensor, stream: @stream); sleep 0.1; raise "ran early" if @stream.completed? }
            comm.all_reduce(@tensor, stream: @stream)
          else
            next_calls.call
          end
          @stream.synchronize
          @tensor.to_a.uniq
        RUBY
      end

      it "frees a stream that waits for a process which is killed", :kills do
        crew = warmed(crew_of(3))
        crew.start("Cuda.holding(@stream.handle, comm.device) { comm.all_reduce(@tensor, stream: @stream); sleep }", on: [0])
        crew.run("@work = comm.all_reduce(@tensor, stream: @stream, async: true); nil", on: [1, 2])
        killed = crew.signal("KILL", 0)
        expect(crew.try("rank == 1 ? @stream.synchronize : @work.wait", on: [1, 2]))
          .to all(have_raised("PeerLostError", ranks: [0], time: be < killed + 1))
        expect(crew.run("roll_call(comm.shrink)", on: [1, 2])).to eq([5, 5])
      end

      it "reports a call's failure from its stream, which another thread has synchronized during the call", :kills do
        crew = warmed(crew_of(2))
        crew.start("sleep 0.3; Cuda.holding(@stream.handle, comm.device) { comm.all_reduce(@tensor, stream: @stream); sleep }", on: [0])
        crew.run("other = once_waiting { @stream.synchronize }; comm.all_reduce(@tensor, stream: @stream); other.kill.join; nil", on: [1])
        crew.signal("KILL", 0)
        expect(crew.try("@stream.synchronize; nil", on: [1])).to all(have_raised("PeerLostError", ranks: [0]))
      end

      it "uses a stream again after a shrink, without its old error", :kills do
        crew = warmed(crew_of(3))
        crew.start("Cuda.holding(@stream.handle, comm.device) { comm.all_reduce(@tensor, stream: @stream); sleep }", on: [0])
        crew.run("comm.all_reduce(@tensor, stream: @stream); nil", on: [1, 2])
        crew.signal("KILL", 0)
        expect(crew.try("comm.barrier", on: [1, 2])).to all(have_raised("PeerLostError", ranks: [0]))
        expect(crew.run("comm.shrink.all_reduce(@tensor.fill(rank), stream: @stream); @stream.synchronize; @tensor.to_a.uniq", on: [1, 2]))
          .to eq([[3], [3]])
      end

      it "uses a stream again after an interrupt as a call on it ends, and a shrink" do
        crew = warmed(crew_of(2))
        crew.start(<<~RUBY)
          trace = TracePoint.new(:c_return) { raise IOError if _1.method_id == :reduce && rank.zero? }
          trace.enable { comm.all_reduce(@tensor, stream: @stream, scale: 1) }
          comm.barrier
        RUBY
        expect(crew.outcomes).to match([have_raised("IOError"), have_raised("PeerLostError", ranks: [0])])
        expect(crew.run("comm.shrink.all_reduce(@tensor.fill(rank + 1), stream: @stream); @stream.synchronize; @tensor.to_a.uniq"))
          .to eq([[3], [3]])
      end

      it "never passes on what a receive on a stream has failed to get", :kills, :nvidia do
        is_staged = mode.per_host || standing_crew(3).run("comm.explain(:all_reduce, bytes: 4)[:transports]").first.include?(:host_staged)
        skip "a staged message waits for its stream" if is_staged
        crew = warmed(crew_of(3))
        crew.start("Cuda.holding(@stream.handle, comm.device) { comm.send(@tensor, dest_rank: 1, stream: @stream); sleep }", on: [0])
        crew.run("comm.recv(@tensor, src_rank: 0, stream: @stream); comm.send(@tensor, dest_rank: 2, stream: @stream)", on: [1])
        crew.run("comm.recv(@tensor, src_rank: 1, stream: @stream); nil", on: [2])
        crew.signal("KILL", 0)
        expect(crew.try("@stream.synchronize; nil", on: [1, 2])).to all(have_raised("PeerLostError", ranks: [0]))
      end

      it "names a process whose stream never gets to the call" do
        crew = standing_crew(3).tap { _1.run("reopen(timeout: 1.5)") }
        outcomes = warmed(crew).try(<<~RUBY)
          Cuda.holding(@stream.handle, comm.device) { comm.all_reduce(@tensor, stream: @stream); sleep 0.01 while comm.ready? } if rank == 2
          comm.all_reduce(@tensor, stream: (@stream if rank == 1)) && @stream.synchronize
        RUBY
        expect(outcomes).to all(have_raised("TimeoutError", ranks: mode.gpus > 1 ? include(2) : [2]))
      end
    end
  end

  # A GPU is split into at most eight nodes, so with more ranks some are launched for by another process.
  [[3, 4], [9, 1]].each do |processes, local_ranks|
    it "gets random calls right when #{processes} processes of #{local_ranks} ranks share only some nodes", Helpers::MODES[3].metadata do
      expect(crew_of(processes).run("@comm = open_communicator(#{local_ranks}); 40.times { Trial.new(comm, _1).run }")).to all(eq(40))
    end
  end

  it "passes short messages of any length between processes that share a GPU, to a stream or not", Helpers::MODES[2].metadata do
    sizes = [0, 1, 2, 1001, 70_000]
    expect(standing_crew(3).run(<<~RUBY)).to eq([2, 0, 1].map { |from| sizes.map { Random.new(from).bytes(_1) << 0 } })
      stream = C::Stream.new(device: 0) if rank == 1
      #{sizes}.map do |size|
        sent, whole = C::Buffer.from_binary(Random.new(rank).bytes(size), dtype: :uint8, device: 0), C::Buffer.zeros(size + 1, dtype: :uint8, device: 0)
        comm.exchange(sent, to: (rank + 1) % 3, into: whole.slice(0, size), from: (rank - 1) % 3, stream:)
        whole.to_binary
      end
    RUBY
  end

  it "knows a GPU by its UUID, whatever each process calls it", gpus: 1 do
    uuid = C::DeviceManager.new.device(0).uuid
    crew = crew_of(2) { { "CUDA_VISIBLE_DEVICES" => [uuid, "0"][_1], "LOCAL_RANK" => _1.to_s } }
    expect(crew.run("@comm = C::Communicator.from_env; [comm.device, roll_call]")).to all(eq([0, 3]))
  end

  it "works when each of two GPUs is device 0 of its process", gpus: 2 do
    crew = crew_of(2) { { "CUDA_VISIBLE_DEVICES" => C::DeviceManager.new.device(_1).uuid } }
    expect(crew.run("@comm = C::Communicator.from_env; 30.times { Trial.new(comm, _1).run }; roll_call")).to eq([3, 3])
  end

  it "mixes processes on a GPU with processes on the host, and maps the pairs that are alike", gpus: 1 do
    expect(crew_of(3).run(<<~RUBY)).to all(eq([Crew::SHARED_GPU, Crew::SHARED_GPU, :shared_memory].product([:host_staged])))
      [[0], [1], [0, 2]].map do |on_host|
        @comm = C::Communicator.from_env(device: on_host.include?(rank) ? :cpu : 0)
        40.times { Trial.new(comm, _1, largest: 900_000).run }
        8.times { GroupTrial.new(comm, _1).run }
        comm.explain(:all_reduce, bytes: 4)[:transports]
      end
    RUBY
  end
end
