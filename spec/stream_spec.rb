# frozen_string_literal: true

RSpec.describe Ignis::Collective::Stream do
  Helpers::MODES.reject(&:isolate).first(2).each do |mode|
    context "with #{mode.name}", mode.metadata do
      let(:comm) { communicator(2) }
      let(:stream) { described_class.new(device: comm.device) }

      it "orders a chain of calls" do
        tensors = comm.buffers([[1, 2], [3, 4]])
        expect(comm.all_reduce_async(tensors, stream:)).to be(tensors)
        gathered = comm.all_gather(comm.reduce_scatter(tensors, stream:), stream: [stream, stream])
        expect(stream.synchronize).to be_completed
        expect(values(gathered)).to all(eq([[8], [12]]))
      end

      it "takes a null stream for none, and a handle in any form", needs: :ffi do
        tensors = comm.buffers([[1], [1]])
        forms = [0, FFI::Pointer::NULL, duck(ptr: nil), stream.handle, stream.to_ptr, duck(to_ptr: Fiddle::Pointer.new(stream.handle))]
        forms.each { |form| comm.all_reduce(tensors, stream: form) }
        comm.barrier
        expect(values(tensors)).to all(eq([2**forms.size]))
      end

      it "raises once destroyed, or in a forked child" do
        stream.handle
        expect(in_child { stream.synchronize }).to match(/CommunicatorError.*forked/)
        stream.destroy!
        expect { comm.all_reduce(comm.buffers([[1], [1]]), stream:) }.to raise_error(ArgumentError, /destroyed/)
        expect(stream.inspect).to eq("#<Ignis::Collective::Stream device=#{comm.device.inspect} destroyed>")
      end
    end
  end

  it "refuses to order ranks on the other kind of device", gpus: 1 do
    comm = communicator(1)
    expect { comm.all_reduce(C::Buffer.zeros(1), stream: described_class.new) }.to raise_error(ArgumentError, /device: :cpu/)
  end
end
