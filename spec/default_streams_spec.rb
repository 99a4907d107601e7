# frozen_string_literal: true

# Another library fills and reads its tensors on each GPU's default stream, as Torch.rb does. The calls get a stream of
# GPU 0 alone. Holding a stream up makes a missing wait certain to show.
RSpec.describe "One stream for ranks on two GPUs", Helpers::MODES.last.metadata do
  let(:stream) { C::Stream.new(device: 0) }
  let(:comm) { communicator(2) }
  let(:tensors) { comm.buffers([[1] * 64] * 2, dtype: :int32) }

  def fill_on_gpu1(tensor, number) = Cuda.on(1) { Cuda.call(:cuMemsetD32Async, tensor.address, number, tensor.size, 0) }

  # Each leaves the sum of both ranks' first elements, or rank 1's own, in rank 0's tensor.
  {
    "an all-reduce" => [8, -> { comm.all_reduce(tensors, stream:) }],
    "an asynchronous all-reduce" => [8, -> { comm.all_reduce(tensors, stream:, async: true) }],
    "a ring" => [8, -> { comm.all_reduce(tensors, stream: [stream, stream], algorithm: :ring) }],
    "a send_recv" => [7, -> { comm.send_recv(tensors[1], src_rank: 1, dst_buffer: tensors[0], dst_rank: 0, stream:) }],
    "a graph's replay" => [8, -> { (@graph ||= stream.capture { comm.all_reduce(tensors, stream:) }).replay }]
  }.each do |name, (expected, call)|
    context "with #{name}", nvidia: name.include?("graph") do
      # Loading a kernel waits for the GPU, so the call is made once before a stream is held.
      before do
        skip "needs peer access" if name.include?("graph") && !comm.topology.full_p2p_mesh?
        tensors.each { _1.fill(0) }
        instance_exec(&call)
        comm.barrier
        tensors.each { _1.fill(1) }
      end

      it "comes after GPU 1's default stream" do
        Cuda.holding(0, 1) do
          fill_on_gpu1(tensors[1], 7)
          instance_exec(&call).then { sleep 0.05 }
        end
        expect(stream.synchronize && tensors[0].to_a.uniq).to eq([expected])
      end

      it "comes before GPU 1's default stream" do
        tensors[1].fill(7)
        Cuda.holding(stream.handle) do
          instance_exec(&call)
          fill_on_gpu1(tensors[1], 0).then { sleep 0.05 }
        end
        expect(stream.synchronize && values(tensors).map(&:uniq)).to eq([[expected], [0]])
      end
    end
  end

  context "when each of two processes has a rank on both" do
    let(:crew) { crew_of(2) }

    before do
      crew.run(<<~RUBY)
        @comm = C::Communicator.open(gpu_ids: [0, 1], rank:, world_size: 2, timeout: 30)
        @stream = C::Stream.new(device: 0)
        @tensors = comm.buffers([[1] * 64] * 2, dtype: :int32)
        comm.all_reduce(@tensors, op: :max, stream: @stream) && comm.barrier
        @fill = ->(number) { Cuda.on(1) { Cuda.call(:cuMemsetD32Async, @tensors[1].address, number, 64, 0) } }
        nil
      RUBY
    end

    it "comes after GPU 1's default stream" do
      expect(crew.run(<<~RUBY)).to all(eq([[16], [16]]))
        Cuda.holding(0, 1) { @fill[7].then { comm.all_reduce(@tensors, stream: @stream) }.then { sleep 0.05 } }
        @stream.synchronize && values(@tensors).map(&:uniq)
      RUBY
    end

    it "comes before GPU 1's default stream" do
      expect(crew.run(<<~RUBY)).to all(eq([[4], [0]]))
        Cuda.holding(@stream.handle) { comm.all_reduce(@tensors, stream: @stream).then { @fill[0] }.then { sleep 0.05 } }
        @stream.synchronize && values(@tensors).map(&:uniq)
      RUBY
    end
  end

  it "orders a process's only rank, and its messages, with a stream of the other process's GPU" do
    expect(crew_of(2).run(<<~RUBY)).to eq([[[14], [7]], [[14], [7]]])
      stream = C::Stream.new(device: 1 - comm.device)
      sum, sent, received = Array.new(3) { buffer([1] * 64, dtype: :int32) }
      calls = [[sum, -> { comm.all_reduce(sum, stream:) }], [sent, -> { comm.exchange(sent, to: 1 - rank, into: received, from: 1 - rank, stream:) }]]
      calls.each { |_, call| call.call }.then { comm.barrier }
      calls.each do |input, call|
        Cuda.holding(0, comm.device) do |release|
          Cuda.on(comm.device) { Cuda.call(:cuMemsetD32Async, input.address, 7, 64, 0) }
          Thread.new { sleep(0.1).then { release.call } }.tap { call.call }.join
        end
      end
      stream.synchronize && values([sum, received]).map(&:uniq)
    RUBY
  end
end
