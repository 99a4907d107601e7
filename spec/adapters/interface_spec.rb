# frozen_string_literal: true

RSpec.describe "A user's own adapter" do
  let(:comm) { communicator(2) }
  # A matrix over a Buffer, in a class that the gem has never seen.
  let(:matrix) { Class.new(Struct.new(:shape, :storage, :locked)) { def to_a = storage.to_a.each_slice(shape.last).to_a } }
  let(:accesses) { [] }

  def adapter(&)
    Object.new.tap { _1.define_singleton_method(:memory, &) }
  end

  def pointing
    seen = accesses
    adapter do |tensor, access|
      seen << access
      { address: tensor.storage.address, nbytes: tensor.storage.nbytes, dtype: tensor.storage.dtype, read_only: tensor.locked }
    end
  end

  def making(kind)
    pointing.tap do |adapter|
      adapter.define_singleton_method(:shape) { |tensor| tensor.shape.dup }
      adapter.define_singleton_method(:empty) { |shape, dtype, device| kind.new(shape, C::Buffer.empty(shape.inject(:*), dtype:, device:)) }
    end
  end

  def matrices(*all, kind: matrix) = all.map { |rows| kind.new([rows.size, rows.first.size], C::Buffer.from(rows.flatten, dtype: :int16)) }

  it "makes a class and its subclasses tensors, even after they were refused", :bad_input do
    tensors = matrices([[1, 2]], [[3, 4]], kind: Class.new(matrix))
    expect { comm.all_reduce(tensors) }.to raise_error(ArgumentError, /byte size/)
    C.register_adapter(matrix, pointing)
    expect(values(comm.all_reduce(tensors))).to all(eq([[4, 6]]))
    expect(comm.all_gather(tensors).flatten).to all(be_a(C::Buffer).and(have_attributes(dtype: :int16)))
  end

  it "takes the name of a class that is not loaded yet" do
    C.register_adapter("Later::Blob", adapter { |tensor, _| tensor.bytes })
    blobs = [[1], [2]].map { stub_const("Later::Blob", Struct.new(:bytes)).new(_1.pack("f")) }
    expect(comm.all_reduce(blobs).map { _1.bytes.unpack("f") }).to all(eq([3]))
  end

  it "says whether a call reads, writes or does both" do
    C.register_adapter(matrix, pointing)
    tensors = matrices([[1]], [[2]])
    comm.reduce(tensors, root: 1)
    comm.broadcast!(tensors)
    expect(accesses).to eq(%i[read read_write read write])
  end

  context "with one that wants to hear of writes" do
    let(:written) { [] }
    let(:tensors) { matrices([[1, 2]], [[3, 4]]) }

    before do
      seen = written
      C.register_adapter(matrix, making(matrix).tap { |adapter| adapter.define_singleton_method(:written) { seen << _1 } })
    end

    # The places in +among+ of the tensors that the block has written.
    def writes(among = tensors)
      written.clear
      yield
      written.filter_map { |tensor| among.index { _1.equal?(tensor) } }
    end

    it "tells it of each tensor that a call has written, and of no other" do
      expect([writes { comm.all_reduce(tensors) }, writes { comm.reduce(tensors, root: 1) }, writes { comm.broadcast!(tensors, root: 1) },
              writes { comm.all_gather(tensors) }, writes { comm.send(tensors[0], dest_rank: 0) }, writes { comm.recv(tensors[1], src_rank: 0) },
              writes { comm.all_reduce(tensors.map { C::Buffer.wrap(_1).slice(1, 1) }) }, writes { C::Buffer.wrap(tensors[0]).fill(0) }])
        .to eq([[0, 1], [1], [0], [], [], [1], [0, 1], [0]])
    end

    it "tells it nothing of a call that is refused", :bad_input do
      uneven = matrices([[1]], [[2, 3]])
      expect(writes(uneven) { expect { comm.all_reduce(uneven) }.to raise_error(ArgumentError) }).to eq([])
    end

    it "tells it when an async call is queued, and again if a wait finds it done" do
      work = nil
      expect([writes { work = comm.all_reduce(tensors, async: true) }, writes { work.wait }, writes { work.wait }]).to eq([[0, 1], [0, 1], []])
      comm.all_reduce(tensors, async: true).tap { comm.all_reduce_value(1) }.then { |known| expect(writes { known.wait }).to eq([]) }
    end

    it "tells it of each replay of a graph, and replays none whose tensor has moved", :bad_input, :nvidia, gpus: 1, mode: Helpers::MODES[2] do
      tensors.each { _1.storage = _1.storage.to(0) }
      stream = C::Stream.new(device: 0)
      graph = comm.then { stream.capture { comm.reduce(tensors, root: 1, stream:) } }
      expect(writes { 2.times { graph.replay } }).to eq([1, 1])
      tensors.first.storage = tensors.first.storage.dup
      expect { graph.replay }.to raise_error(ArgumentError, /has been freed or resized/)
      expect(stream.synchronize && tensors.last.to_a).to eq([[5, 8]])
    end
  end

  it "returns the adapter's own kind, in the senders' shapes" do
    C.register_adapter(matrix, making(matrix))
    expect(values(comm.all_gather(matrices([[1, 2]], [[3], [4], [5]])))).to all(eq([[[1, 2]], [[3], [4], [5]]]))
    expect(values(comm.reduce_scatter(matrices([[1, 2], [3, 4]], [[1, 1], [1, 1]])))).to eq([[[2, 3]], [[4, 5]]])
  end

  it "reads a read-only tensor, and refuses to write it", :bad_input do
    C.register_adapter(matrix, pointing)
    tensors = matrices([[1]], [[2]]).tap { _1.last.locked = true }
    expect(comm.reduce(tensors).to_a).to eq([[3]])
    expect { comm.all_reduce(tensors) }.to raise_error(FrozenError, /read-only/)
  end

  it "refuses an adapter that is wrong, or answers wrongly", :bad_input do
    expect { C.register_adapter(matrix, Object.new) }.to raise_error(ArgumentError, /needs memory\(tensor, access\)/)
    expect { C.register_adapter(:name, pointing) }.to raise_error(ArgumentError, /class or its name/)
    { nil => /must give address/, { nbytes: 4 } => /must give/, { address: 8, nbytes: 0, readonly: true } => /may give/,
      { address: 0, nbytes: 4, device: :cpu } => /null/,
      { address: 4096, nbytes: 4 } => /not memory/, { address: 8, nbytes: 0, dtype: :quad } => /Invalid dtype/ }.each do |answer, message|
      C.register_adapter(matrix, adapter { |*| answer })
      expect { C::Buffer.wrap(matrix.new) }.to raise_error(ArgumentError, message)
    end
    C.register_adapter(matrix, adapter { |tensor, _| tensor.class.new })
    expect { C::Buffer.wrap(matrix.new) }.to raise_error(ArgumentError, /never arrives/)
  end

  # These libraries cannot be had here, so this shows only that the adapters read what their documentation lists.
  context "with stand-ins" do
    it "takes both kinds of NvArray, unless one is on the host", :bad_input do
      plain = stub_const("Ignis::NvArray", Struct.new(:device_memory, :device_ptr, :nbytes, :dtype))
      shared = stub_const("Ignis::Shared::NvArray", Struct.new(:ptr, :size_bytes, :dtype))
      one, two = comm.buffers([[1, 2], [3, 4]], dtype: :int64)
      comm.all_reduce([plain.new(one, one.address, 16, :int64), shared.new(two.address, 16, :int64)])
      expect(values([one, two])).to all(eq([4, 6]))
      expect { C::Buffer.wrap(plain.new(nil, nil, 16, :int64)) }.to raise_error(ArgumentError, /no memory on a GPU/)
    end

    it "says so if Cumo does not export its accessors" do
      expect(script_output(<<~RUBY)).to include('does not export "cumo_na_get_offset_pointer_for_read_write"')
        require "ignis-collective"
        module Cumo
          NArray = Struct.new(:shape, :byte_swapped?)
          %i[DFloat SFloat Int64 Int32 Int16 Int8 UInt64 UInt32 UInt16 UInt8 DComplex SComplex].each { const_set(_1, Class.new(NArray)) }
        end
        Ignis::Collective::Buffer.wrap(Cumo::SFloat.new([], false)) rescue puts $!.message
      RUBY
    end
  end
end
