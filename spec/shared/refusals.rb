# frozen_string_literal: true

RSpec.shared_examples "refusals" do
  let(:comm) { communicator(2) }
  let(:tensors) { comm.buffers([[1, 2, 3, 4], [5, 6, 7, 8]]) }

  def on(rank, numbers, dtype: :float32) = C::Buffer.from(numbers, dtype:, device: comm.devices[rank])

  # A refused call must change nothing, and leave the communicator usable.
  def expect_refusal(error, message, &)
    expect(&).to raise_error(error, message)
    expect(values(tensors)).to eq([[1, 2, 3, 4], [5, 6, 7, 8]])
    expect(values(comm.all_reduce(comm.buffers([[1], [2]])))).to eq([[3], [3]])
  end

  it "keeps the original's texts" do
    expect_refusal(ArgumentError, "Invalid reduction op: xor. Valid: [:sum, :prod, :min, :max, :avg]") { comm.all_reduce(tensors, op: :xor) }
    expect_refusal(ArgumentError, "Expected 2 tensors, got 1") { comm.all_reduce(tensors.first(1)) }
    expect_refusal(ArgumentError, "Invalid GPU index: 9. Valid: 0-1") { comm.reduce(tensors, root: 9) }
    expect_refusal(ArgumentError, "Invalid GPU index: -1. Valid: 0-1") { comm.send(tensors[0], dest_rank: -1) }
    expect_refusal(ArgumentError, "Stream required for async operation") { comm.all_reduce_async(tensors, stream: nil) }
    expect_refusal(ArgumentError, "cannot determine byte size of NilClass") { comm.all_reduce([tensors[0], nil]) }
    expect_refusal(ArgumentError, /missing keyword: :dest_rank/) { comm.send("abcd".b, dst_rank: 1) }
    expect_refusal(ArgumentError, "cannot determine byte size of Object") { comm.all_reduce([tensors[0], Object.new]) }
  end

  it "names a bad algorithm, dtype or stream" do
    expect_refusal(ArgumentError, /Invalid algorithm: star.*:ring/) { comm.all_reduce(tensors, algorithm: :star) }
    expect_refusal(ArgumentError, /Invalid dtype: float128.*:bfloat16/) { comm.all_reduce(tensors, dtype: :float128) }
    expect_refusal(ArgumentError, /Invalid stream: String/) { comm.all_reduce(tensors, stream: "fast") }
    expect_refusal(ArgumentError, /Expected 1 stream or 2, got 3/) { comm.all_reduce(tensors, stream: [0, 0, 0]) }
    expect_refusal(ArgumentError, /stream/) { comm.all_reduce(tensors, stream: 4096) }
  end

  it "refuses unequal sizes" do
    expect_refusal(ArgumentError, /rank 0's tensor has 4 elements.*rank 1's tensor has 3/) { comm.all_reduce([tensors[0], on(1, [1, 2, 3])]) }
    expect_refusal(ArgumentError, /Unequal sizes/) { comm.broadcast!([on(0, [1]), tensors[1]]) }
    expect_refusal(ArgumentError, /has 4 elements, but its shard of 4 has 2/) { comm.reduce_scatter(comm.buffers(rows(2, 4)), into: tensors) }
    expect_refusal(ArgumentError, /8 bytes together/) { comm.all_gather(comm.buffers([[1], [2]]), into: tensors) }
    expect_refusal(ArgumentError, /tensor 1 has 1 .*tensor 1 has 2/) { comm.all_reduce_many(tensors.zip([on(0, [1]), on(1, [1, 2])])) }
    expect_refusal(ArgumentError, /Expected 1 tensors, got 2/) { comm.all_reduce_many([[tensors[0]], [tensors[1], on(1, [1])]]) }
    expect_refusal(ArgumentError, /only 16 bytes, but 20/) { comm.send_recv(tensors[0], src_rank: 0, dst_buffer: tensors[1], dst_rank: 1, size: 20) }
  end

  it "refuses unequal dtypes, and bytes that are no whole number of elements" do
    expect_refusal(ArgumentError, /float32, but rank 1's tensor is int32/) { comm.all_reduce([tensors[0], on(1, [1, 2, 3, 4], dtype: :int32)]) }
    expect_refusal(ArgumentError, /dtype: :int32, but rank 0's tensor is float32/) { comm.all_reduce(tensors, dtype: :int32) }
    expect_refusal(ArgumentError, /7 bytes.*not a whole number of float32/) { comm.all_reduce(tensors.map { duck(ptr: _1.address, nbytes: 7) }) }
  end

  it "refuses a written tensor that overlaps another, but not inputs that alias" do
    skip "the ranks share no memory" unless comm.devices.uniq.one?
    expect_refusal(ArgumentError, /overlaps/) { comm.all_reduce([tensors[0], tensors[0]]) }
    expect_refusal(ArgumentError, /overlaps/) { comm.broadcast!([tensors[0].slice(0, 3), tensors[0].slice(1, 3)]) }
    expect_refusal(ArgumentError, /overlaps/) { comm.reduce_scatter(tensors, into: tensors.map { _1.slice(1, 2) }) }
    expect_refusal(ArgumentError, /overlaps/) { comm.all_gather(tensors.map { _1.slice(1, 2) }, into: tensors) }
    expect(values(comm.reduce_scatter([tensors[0]] * 2))).to eq([[2, 4], [6, 8]])
  end

  it "refuses a freed tensor, a view of one, and a pointer into one" do
    freed = on(1, [1, 2, 3, 4])
    stale = [freed, freed.slice(0, 4), freed.to_ptr].tap { freed.free }
    stale.each { |tensor| expect_refusal(ArgumentError, /freed/) { comm.all_reduce([tensors[0], tensor]) } }
  end

  it "refuses a pointer whose allocation is shorter than its stated size" do
    expect_refusal(ArgumentError, /20 bytes.*ends after 16/) { comm.all_reduce(tensors.map { duck(ptr: _1.address, nbytes: 20) }) }
  end

  it "writes to no frozen tensor, but reads one" do
    frozen = on(1, [9, 9, 9, 9]).freeze
    expect_refusal(FrozenError, /frozen/) { comm.all_reduce([tensors[0], frozen]) }
    expect_refusal(FrozenError, /frozen/) { comm.all_reduce([tensors[0], frozen.slice(0, 4)]) }
    expect(comm.reduce([tensors[0], frozen]).to_a).to eq([10, 11, 12, 13])
  end

  it "names both devices and the fix for a tensor on the wrong one", gpus: 1 do
    stray = tensors[1].to(comm.device == :cpu ? 0 : :cpu)
    expect_refusal(ArgumentError, /(?=.*GPU \d)(?=.*:cpu).*Buffer#to/) { comm.all_reduce([tensors[0], stray]) }
  end
end
