# frozen_string_literal: true

RSpec.describe "Host tensors" do
  let(:comm) { communicator(2) }

  def ffi(numbers) = FFI::MemoryPointer.new(:float, numbers.size).write_array_of_float(numbers)
  def floats_at(pointer) = pointer.read_array_of_float(pointer.size / 4)
  def io_buffer(numbers) = IO::Buffer.new(4 * numbers.size).tap { _1.set_string(numbers.pack("f*")) }

  def fiddle(numbers)
    Fiddle::Pointer.malloc(4 * numbers.size, Fiddle::RUBY_FREE).tap { _1[0, _1.size] = numbers.pack("f*") }
  end

  # How to make each kind of tensor, and how to read it without the gem.
  def kinds
    {
      string: [->(row) { row.pack("f*") }, ->(tensor) { tensor.unpack("f*") }],
      ffi: [method(:ffi), method(:floats_at)],
      fiddle: [method(:fiddle), ->(tensor) { tensor.to_str.unpack("f*") }],
      io_buffer: [method(:io_buffer), ->(tensor) { tensor.get_string.unpack("f*") }],
      narray: [->(row) { NArray.to_na(row).to_type(NArray::SFLOAT) }, :to_a.to_proc],
      memory_view: [->(row) { Exporter.new(row, format: "f") }, :to_a.to_proc],
      duck: [->(row) { duck(data_ptr: ffi(row), byte_size: 4 * row.size) }, ->(tensor) { floats_at(tensor.data_ptr) }]
    }
  end

  { string: [], ffi: :ffi, fiddle: [], io_buffer: [], narray: :narray, memory_view: :ffi, duck: :ffi }.each do |kind, needs|
    it "reduces a #{kind} in place, whatever its size", needs: needs do
      make, read = kinds.fetch(kind)
      [1, 5, 100, 200_000].each do |count|
        expect(comm.all_reduce(rows(2, count).map(&make)).map(&read)).to all(eq(sum_of(rows(2, count))))
      end
    end

    it "keeps a wrapped #{kind} alive and in reach under GC stress and compaction", :slow, needs: needs do
      wrapped = rows(2, 3).map { C::Buffer.wrap(kinds.fetch(kind).first.call(_1)) }
      compact_heap
      comm.size
      with_gc_stress { comm.all_reduce(wrapped) }
      compact_heap
      expect(values(wrapped)).to all(eq(sum_of(rows(2, 3))))
    end
  end

  it "takes every way that the original had of giving a pointer and a size", needs: :ffi do
    %i[device_ffi_ptr device_ptr data_ptr ptr].product(%i[nbytes size_bytes byte_size]).each do |pointer, size|
      memory = [ffi([1, 2]), ffi([3, 4])]
      comm.all_reduce([memory[0].address, Fiddle::Pointer.new(memory[1].address)].map { duck(pointer => _1, size => 8) })
      expect(memory.map { _1.read_array_of_float(2) }).to all(eq([4, 6]))
    end
  end

  it "takes the dtype from the tensor, or from the call for plain bytes", needs: %i[ffi narray] do
    expect(comm.all_reduce([[1, -2], [3, -4]].map { _1.pack("s*") }, dtype: :int16).map { _1.unpack("s*") }).to all(eq([4, -6]))
    expect(values(comm.all_reduce([NArray[1, 2], NArray[3, 4]], op: :prod))).to all(eq([3, 8]))
    expect(values(comm.all_reduce([NArray[1i], NArray[2 + 3i]]))).to all(eq([2 + 4i]))
    expect(values(comm.all_reduce([NArray[0.1], Exporter.new([0.2], format: "d")]))).to all(eq([0.1 + 0.2]))
    expect(C::Buffer.wrap(duck(ptr: ffi([0, 0]), nbytes: 8, dtype: :int16))).to have_attributes(dtype: :int16, size: 4)
  end

  it "moves plain bytes of any length" do
    expect(comm.broadcast("hello".b).map(&:to_binary)).to eq(%w[hello hello])
    expect(comm.all_gather(["ab".b, "cdef".b]).last.map(&:to_binary)).to eq(%w[ab cdef])
  end

  it "leaves alone a String that shared its bytes with the one reduced" do
    [2, 5000].each do |count|
      original = numbers(0, count).pack("f*")
      comm.all_reduce([original.dup, original.dup])
      wrapped = C::Buffer.wrap(original)
      copy = original.dup
      wrapped.fill(1)
      expect([copy.unpack("f*"), original.unpack("f*")]).to eq([numbers(0, count), [1] * count])
    end
  end

  it "lets ranks work on ranges of one String, and unlocks it afterwards" do
    string = "\0\0\0\0\1\0\0\0".b.tap(&:ascii_only?)
    whole = C::Buffer.wrap(string, dtype: :int32)
    whole.slice(0, 1).fill(-3)
    comm.all_reduce([whole.slice(0, 1), whole.slice(1, 1)])
    expect([string.ascii_only?, (string << "more").unpack("l2")]).to eq([false, [-2, -2]])
  end

  it "reads frozen and read-only tensors", :bad_input, needs: :ffi do
    [[7].pack("f").freeze, Exporter.new([7], format: nil, readonly: true), IO::Buffer.for([7].pack("f").freeze)].each do |tensor|
      expect(comm.reduce([C::Buffer.from([1]), tensor]).to_a).to eq([8])
      expect { comm.all_reduce([C::Buffer.from([1]), tensor]) }.to raise_error(FrozenError)
    end
  end

  it "refuses one column of a matrix, and a transposed one, and releases their views", :bad_input, needs: :ffi do
    [[[2], [8]], [[2, 2], [4, 8]]].each do |shape, strides|
      strided = Exporter.new([1, 2, 3, 4], format: "f", shape:, strides:)
      expect { C::Buffer.wrap(strided) }.to raise_error(ArgumentError, /not contiguous/)
      expect(strided.open_views).to eq(0)
    end
    expect(C::Buffer.wrap(Exporter.new([1, 2, 3, 4], format: "f", shape: [2, 2], strides: [8, 4])).to_a).to eq([1, 2, 3, 4])
  end

  it "refuses elements that have no dtype here", :bad_input, needs: %i[ffi narray] do
    [NArray.object(2), Exporter.new([1], format: "g"), duck(ptr: ffi([1]), nbytes: 4, dtype: :quad)].each do |tensor|
      expect { C::Buffer.wrap(tensor) }.to raise_error(ArgumentError, /dtype/)
    end
  end

  it "notices memory that has shrunk or gone since it was wrapped", :bad_input do
    string = [1, 2].pack("f*")
    io = io_buffer([1, 2])
    pointer = fiddle([1, 2])
    views = [string, io, io.slice(4, 4), pointer].map { C::Buffer.wrap(_1) }
    string.clear
    io.free
    pointer.call_free
    views.each { |view| expect { view.to_a }.to raise_error(ArgumentError, /only 0 bytes|freed/) }
  end

  it "refuses pointers that cannot be right", :bad_input, needs: :ffi do
    [0, 4096, -1, 2**70].each { |address| expect { C::Buffer.wrap(address, nbytes: 4) }.to raise_error(ArgumentError, /memory|address/) }
    expect { C::Buffer.wrap(duck(ptr: ffi([1]), nbytes: 8)) }.to raise_error(ArgumentError, /ends after 4/)
    expect { C::Buffer.wrap(duck(ptr: nil, nbytes: 8)) }.to raise_error(ArgumentError, /address/)
    expect { C::Buffer.wrap(FFI::Pointer.new(ffi([1]).address)) }.to raise_error(ArgumentError, /byte size of FFI::Pointer/)
    [nil, 1.5, :name, [1], BasicObject.new].each { |object| expect { C::Buffer.wrap(object) }.to raise_error(ArgumentError, /byte size/) }
  end

  it "survives a tensor that changes the others while it is asked for its size", :bad_input, needs: :ffi do
    string = numbers(0, 1000).pack("f*")
    meddler = duck(ptr: ffi(numbers(1, 1000)))
    meddler.define_singleton_method(:nbytes) { string.clear && 4000 }
    expect { comm.all_reduce([string, meddler]) }.to raise_error(ArgumentError, /Unequal sizes/)
  end
end
