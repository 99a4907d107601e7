# frozen_string_literal: true

RSpec.shared_examples "point-to-point calls" do
  let(:comm) { communicator(3) }
  let(:tensors) { comm.buffers([[1, 2], [3, 4], [5, 6]]) }

  it "delivers copies of what was sent, in order for each pair" do
    expect(comm.send(tensors[0], dest_rank: 2)).to be_nil
    comm.send(tensors[1], dest_rank: 2, src_rank: 1)
    comm.send(tensors[0].fill(9), dest_rank: 2)
    received = [0, 0, 1].map { |src_rank| comm.recv(tensors[2], src_rank:, dst_rank: 2).to_a }
    expect(received).to eq([[1, 2], [9, 9], [3, 4]])
  end

  it "takes raw pointers when it is told the size", needs: :ffi do
    pointers = tensors.map { FFI::Pointer.new(_1.address) }
    comm.send(pointers[1], dest_rank: 0, src_rank: 1, size: 4)
    comm.recv(pointers[0], src_rank: 1, size: 4)
    comm.send_recv(pointers[2].address + 4, src_rank: 2, dst_buffer: pointers[1], dst_rank: 1, size: 4)
    expect(values(tensors)).to eq([[3, 2], [6, 4], [5, 6]])
  end

  it "moves chunk_size bytes of raw pointers all to all" do
    sent, received = [rows(3, 6), [[0] * 6] * 3].map { comm.buffers(_1) }
    pointers = [sent, received].map { |buffers| buffers.map { |buffer| [0, 8, 16].map { buffer.address + _1 } } }
    comm.all_to_all(*pointers, chunk_size: 8)
    expect(values(received)).to eq(rows(3, 6).map { _1.each_slice(2).to_a }.transpose.map(&:flatten))
  end

  it "refuses a receive of another size, and keeps the message" do
    comm.send(tensors[1], dest_rank: 0, src_rank: 1)
    expect { comm.recv(tensors[0].slice(0, 1), src_rank: 1) }.to raise_error(ArgumentError, /sent 8 bytes.* has 4/)
    comm.recv(tensors[0], src_rank: 1)
    expect(tensors[0].to_a).to eq([3, 4])
  end

  it "treats one recv after a send_recv as a barrier, and raises for any other with nothing pending" do
    comm.send_recv(tensors[0], src_rank: 0, dst_buffer: tensors[2], dst_rank: 2, size: 8)
    expect { comm.recv(tensors[1], src_rank: 0, dst_rank: 1) }.to raise_error(C::CommunicatorError, /Nothing has been sent/)
    expect([comm.recv(tensors[2], src_rank: 0, size: 8), tensors[2].to_a]).to eq([tensors[2], [1, 2]])
    expect { comm.recv(tensors[2], src_rank: 0, dst_rank: 2) }.to raise_error(C::CommunicatorError)
  end

  it "exchanges for the first rank, and sends nothing if it cannot receive" do
    into = C::Buffer.zeros(2, device: comm.device)
    expect { comm.exchange(tensors[0], to: 1, into:, from: 2) }.to raise_error(C::CommunicatorError)
    comm.send(tensors[2], dest_rank: 0, src_rank: 2)
    expect(comm.exchange(tensors[0].fill(7), to: 1, into:, from: 2).to_a).to eq([5, 6])
    comm.recv(tensors[1], src_rank: 0, dst_rank: 1)
    expect(tensors[1].to_a).to eq([7, 7])
  end

  it "takes a pending message before one that the same exchange sends" do
    into = C::Buffer.zeros(2, device: comm.device)
    comm.send(tensors[0], dest_rank: 0)
    expect(comm.exchange(tensors[0].fill(7), to: 0, into:, from: 0).to_a).to eq([1, 2])
    comm.recv(into, src_rank: 0)
    expect(into.to_a).to eq([7, 7])
  end
end
