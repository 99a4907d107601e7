# frozen_string_literal: true

RSpec.describe Ignis::Collective::Buffer do
  { "the host" => [:cpu, {}], "a GPU" => [0, { gpus: 1 }] }.each do |name, (device, metadata)|
    context "when on #{name}", metadata do
      subject(:buffer) { described_class.from([1, 2.5, -3, 4], device:) }

      it "describes itself" do
        expect(buffer).to have_attributes(size: 4, nbytes: 16, dtype: :float32, device:, null?: false, to_binary: [1, 2.5, -3, 4].pack("f*"))
        expect(buffer.inspect).to eq("#<Ignis::Collective::Buffer float32[4] device=#{device.inspect} [1.0, 2.5, -3.0, 4.0]>")
        expect(described_class.zeros(10**6, dtype: :int8, device:).inspect).to end_with("[0, 0, 0, 0, 0, 0, ...]>")
      end

      it "has views that share its memory" do
        view = buffer.slice(1, 3).slice(1, 2).fill(9)
        expect([buffer.to_a, view.address - buffer.address]).to eq([[1, 2.5, 9, 9], 8])
        expect(described_class.wrap(buffer, dtype: :uint16, nbytes: 4).to_a).to eq([1].pack("f").unpack("S*"))
      end

      it "copies from Arrays, Strings and overlapping views, and to other devices" do
        copies = [buffer.dup, buffer.to(:cpu), buffer.to(:cpu).to(device)]
        expect(buffer.copy_from([5, 6, 7, 8]).slice(1, 3).copy_from(buffer.slice(0, 3)).to_a).to eq([5, 6, 7])
        expect(buffer.copy_from([0, 1, 0, 1].pack("f*")).to_a).to eq([0, 1, 0, 1])
        expect(values(copies)).to all(eq([1, 2.5, -3, 4]))
      end

      it "fills any length, and zeroes recycled memory" do
        { float64: 0.1, int16: -2, uint8: 7 }.each do |dtype, value|
          expect(described_class.empty(300_001, dtype:, device:).fill(value).to_a.tally).to eq(value => 300_001)
        end
        described_class.empty(999, device:).fill(1).free
        expect(described_class.zeros(999, device:).to_a).to all(eq(0))
      end

      it "raises after free, as do its views, but not after a view is freed" do
        view = buffer.slice(0, 1)
        buffer.slice(0, 2).free
        expect(view.to_a).to eq([1])
        2.times { buffer.free }
        [buffer, view].product(%i[to_a address to_ptr dup]).each do |gone, method|
          expect { gone.public_send(method) }.to raise_error(ArgumentError, /freed/)
        end
        expect(view.inspect).to end_with("freed>")
      end

      it "gives its memory back when freed or collected" do
        GC.start
        used = -> { C.memory_usage(device)[:used] }
        before = used.call
        described_class.empty(1 << 20, device:).tap { expect(used.call).to eq(before + (4 << 20)) }.free
        expect(used.call).to eq(before)
        peak = Array.new(200) { described_class.empty(8 << 20, device:) && used.call }.max
        expect(peak - before).to be < 40 * (32 << 20)
      end

      it "prompts no collections in a loop that frees its results" do
        C::Communicator.open(**(device == :cpu ? { host_ranks: 4 } : { gpu_ids: [device] * 4 })) do |comm|
          tensors = Array.new(4) { described_class.zeros(4 << 20, device:) }
          before = GC.count
          40.times { comm.gather(tensors).each(&:free) }
          expect(GC.count - before).to be < 10
        end
      end

      it "raises DeviceError for more memory than there is" do
        expect { described_class.empty(2**50, device:) }.to raise_error(C::DeviceError, /Out of memory/)
      end
    end
  end

  Reference::FLOATS.each do |dtype, format|
    it "rounds numbers to #{dtype} once, to nearest even" do
      known = Reference.codes(dtype, Random.new(5)).flat_map { [_1, _1 ^ 1] }.map { format.decode(_1) }
      ties = known.each_slice(2).map { |low, high| (low / 2) + (high / 2) }
      given = known + ties.flat_map { [_1, _1.next_float, _1.prev_float] } + [1e300, -1e-300, Float::INFINITY]
      buffer = described_class.from(given, dtype:)
      expected = Reference.exact(given.map { format.round(_1) })
      expect([Reference.unpack(buffer.to_binary, dtype), buffer.to_a].map { Reference.exact(_1) }).to all(eq(expected))
    end
  end

  Reference::INTEGERS.each do |dtype|
    it "holds the whole range of #{dtype}, and nothing beyond it", :bad_input do
      span = 2**Reference.bits(dtype)
      low = dtype.start_with?("u") ? 0 : -span / 2
      expect(described_class.from([low, low + span - 1, 3.0], dtype:).to_a).to eq([low, low + span - 1, 3])
      [low - 1, low + span, 0.5, Float::NAN, 10**50].each do |number|
        expect { described_class.from([number], dtype:) }.to raise_error(ArgumentError, /does not fit #{dtype}/)
      end
    end
  end

  it "names what is wrong with its arguments", :bad_input do
    buffer = described_class.from([1, 2])
    {
      -> { described_class.from([1, "2"]) } => /Element 1 is "2"/, -> { described_class.from(3) } => /Array/,
      -> { described_class.zeros(-1) } => /size must be/, -> { described_class.zeros(1, device: :tpu) } => /Invalid device/,
      -> { described_class.zeros(1, device: 99) } => /Invalid GPU IDs: \[99\]/,
      -> { described_class.from_binary("abcde") } => /not a whole number/, -> { buffer.slice(1, 2) } => /Cannot take/,
      -> { buffer.copy_from([1]) } => /1 numbers into a Buffer of 2/, -> { buffer.copy_from("abcd") } => /4 bytes/,
      -> { buffer.copy_from(described_class.from([1, 2], dtype: :int32)) } => /Unequal dtypes/
    }.each { |call, message| expect(&call).to raise_error(ArgumentError, message) }
  end

  it "is accepted by FFI functions, through a pointer that keeps it alive", needs: :ffi do
    memset = FFI::Function.new(:pointer, %i[pointer int size_t], FFI::DynamicLibrary.open(nil, 1).find_function("memset"))
    pointer = described_class.zeros(3 << 20, dtype: :uint8).tap { memset.call(_1, 7, 2) }.to_ptr
    GC.start
    C.release_memory
    expect([pointer.class, pointer.read_bytes(3), described_class.wrap(pointer).dtype]).to eq([FFI::Pointer, "\7\7\0", :uint8])
  end

  it "keeps host memory mapped under a pointer that outlives a free" do
    buffer = described_class.zeros(3 << 20).fill(2)
    pointer = buffer.to_ptr.tap { buffer.free }
    C.release_memory
    expect(Fiddle::Pointer.new(pointer.to_i)[0, 4].unpack1("f")).to eq(2)
  end

  it "holds complex numbers and bools, and keeps them out of other dtypes", :bad_input do
    expect(described_class.from([1, 2.5 - 1i], dtype: :complex64).to_binary.unpack("f*")).to eq([1, 0, 2.5, -1])
    expect(described_class.zeros(2, dtype: :bool).tap { _1.slice(1, 1).fill(true) }).to have_attributes(to_a: [false, true], to_binary: "\0\1")
    { float32: 1i, int8: true, complex64: false, bool: 2 }.each do |dtype, value|
      expect { described_class.from([value], dtype:) }.to raise_error(ArgumentError, /#{dtype}/)
    end
  end

  it "gives a Fiddle pointer when FFI is not loaded" do
    expect(script_output('require "ignis-collective"; p Ignis::Collective::Buffer.from([1]).to_ptr.class')).to eq("Fiddle::Pointer\n")
  end

  it "raises rather than die of a limit on file sizes" do
    expect(in_child { Process.setrlimit(:FSIZE, 1 << 20) || described_class.zeros(1 << 22) }).to match(/DeviceError.*ulimit -f/)
  end

  it "tells the GC its size" do
    require "objspace"
    expect(ObjectSpace.memsize_of(described_class.empty(1 << 20))).to be >= 4 << 20
  end

  it "raises in a forked child, which cannot disturb its parent's memory" do
    buffer = described_class.empty(1 << 20).fill(1)
    expect(in_child { buffer.fill(2) }).to match(/CommunicatorError.*forked/)
    expect(in_child { [buffer.free, C.release_memory, described_class.empty(1 << 20).fill(3).slice(0, 1).to_a] }).to eq("[nil, nil, [3.0]]")
    expect(buffer.to_a.uniq).to eq([1])
  end
end
