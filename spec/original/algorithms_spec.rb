# frozen_string_literal: true

RSpec.describe Ignis::Collective::Algorithms do
  let(:device) { mode.gpus.zero? ? :cpu : 0 }
  let(:ops) { described_class::ReductionOps }

  def on_device(lists, dtype: :float32) = lists.map { C::Buffer.from(_1, dtype:, device:) }
  def ring_of(count) = C::Algorithms::Ring.new(ring_order: [0] * count, transport_selector: nil)
  def tree_of(kind, count) = C::Algorithms.const_get(kind).new(gpu_ids: [0] * count, transport_selector: nil)
  def summing(buffers) = { buffers: buffers.map(&:address), sizes: buffers.map(&:nbytes), dtype: :float32, op: :sum, streams: nil }
  def shares(whole, count) = whole.each_slice(whole.size.fdiv(count).ceil).to_a.then { |cut| Array.new(count) { cut[_1] || [] } }

  Helpers::MODES.reject(&:isolate).first(2).each do |mode|
    context "with Ring on #{mode.name}", mode.metadata do
      Reference::OPS.product(%i[float32 int32]).each do |op, dtype|
        it "takes the #{op} of #{dtype} behind raw pointers" do
          buffers = on_device(rows(4, 103), dtype:)
          given = values(buffers)
          ring_of(4).all_reduce(**summing(buffers), dtype:, op:, streams: [nil] * 4)
          expected = Reference.reduce(given, dtype, op).map { dtype == :float32 && op == :prod ? be_within(1e-4).percent_of(_1) : _1 }
          expect(values(buffers)).to all(match(expected))
        end
      end

      it "leaves alone what lies past the sizes, on each rank's stream" do
        buffers = on_device([[1, 2, 3], [10, 20, 30]])
        streams = Array.new(2) { C::Stream.new(device:) }
        ring_of(2).all_reduce(**summing(buffers), buffers: buffers.map(&:to_ptr), sizes: [8, 8], streams:)
        streams.each(&:synchronize)
        expect(values(buffers)).to eq([[11, 22, 3], [11, 22, 30]])
      end

      [[1, 5], [3, 100], [4, 5]].each do |ranks, count|
        it "scatters the sum of #{count} elements over #{ranks}, into other buffers and in place" do
          buffers = on_device(rows(ranks, count))
          expected = shares(sum_of(rows(ranks, count)), ranks)
          results = on_device([[-1] * count] * ranks)
          ring_of(ranks).reduce_scatter(**summing(buffers), result_buffers: results.map(&:address))
          expect(values(results)).to eq(expected.map { _1 + ([-1] * (count - _1.size)) })
          expect(values(buffers)).to eq(rows(ranks, count))
          ring_of(ranks).scatter_reduce_only(**summing(buffers))
          expect(values(buffers).map.with_index { |row, rank| shares(row, ranks)[rank] }).to eq(expected)
        end
      end

      it "gathers bytes of unequal lengths, of which one is none at a null pointer" do
        parts = on_device([[1, 2, 3], [4, 5]], dtype: :uint8)
        wholes = on_device([[0] * 6] * 3, dtype: :uint8)
        ring_of(3).all_gather_standalone(send_buffers: parts.map(&:address).insert(1, 0), recv_buffers: wholes.map(&:address),
                                         send_sizes: [3, 0, 2], streams: nil)
        expect(values(wholes)).to all(eq([1, 2, 3, 4, 5, 0]))
      end

      it "all-reduces for a Pipeliner" do
        buffers = on_device(rows(3, 5000))
        C::Algorithms::Pipeliner.new(chunk_size: 1024).execute_pipelined_all_reduce(ring: ring_of(3), buffers: buffers.map(&:address),
                                                                                    total_size: 20_000, dtype: :float32, op: :sum)
        expect(values(buffers)).to all(eq(sum_of(rows(3, 5000))))
      end

      it "names what is wrong with a call, and writes nothing", :bad_input do
        buffers = on_device([[1, 2], [3, 4]])
        { { buffers: buffers.first(1) } => /Expected 2 buffers, got 1/, { sizes: [8] } => /Expected 2 sizes, got 1/,
          { sizes: [8, -8] } => /size must be .* got -8/, { sizes: [8, 4] } => /Unequal sizes/i, { sizes: [6, 6] } => /whole number/,
          { op: :xor } => /Invalid reduction op: xor/, { dtype: nil } => /Invalid dtype: nil/, { buffers: [nil, nil] } => /NilClass/,
          { buffers:, sizes: [12, 12] } => /12/, { streams: [Object.new] * 2 } => /Invalid stream/ }.each do |wrong, message|
          expect { ring_of(2).all_reduce(**summing(buffers), **wrong) }.to raise_error(ArgumentError, message)
        end
        expect(values(buffers)).to eq([[1, 2], [3, 4]])
      end
    end

    %i[Tree DoubleBinaryTree].each do |kind|
      context "with #{kind} on #{mode.name}", mode.metadata do
        [[1, 0], [2, 1], [5, 0], [5, 3]].each do |ranks, root|
          it "reduces to and broadcasts from rank #{root} of #{ranks}" do
            buffers = on_device(rows(ranks, 301))
            sum = sum_of(rows(ranks, 301))
            tree_of(kind, ranks).reduce(**summing(buffers), root:)
            expect(values(buffers)).to eq(rows(ranks, 301).fill(sum, root, 1))
            pointers = buffers.map(&:address)
            tree_of(kind, ranks).broadcast(buffer: pointers[root], buffers: pointers, size: 1204, root:, streams: nil)
            expect(values(buffers)).to all(eq(sum))
          end
        end

        it "broadcasts from a buffer of its own, on streams, with or without one for the root" do
          source, *buffers = on_device([[7, 8, 9], *[[0, 0, 0]] * 3], dtype: :uint8)
          streams = Array.new(3) { C::Stream.new(device:) }
          tree_of(kind, 3).broadcast(buffer: source, buffers:, size: 1, root: 1, streams:)
          tree_of(kind, 3).broadcast(buffer: source, buffers: [buffers[0], nil, buffers[2]], size: 2, root: 1, streams:)
          streams.each(&:synchronize)
          expect(values(buffers)).to eq([[7, 8, 0], [7, 0, 0], [7, 8, 0]])
        end

        it "writes nothing in a broadcast that it refuses", :bad_input do
          source, *buffers = on_device([[9], [1], [2]])
          expect { tree_of(kind, 2).broadcast(buffer: source, buffers:, size: 4, root: 0, streams: [nil, "bad"]) }.to raise_error(ArgumentError)
          expect { tree_of(kind, 2).broadcast(buffer: source, buffers: buffers.tap { _1.last.freeze }, size: 4, root: 0, streams: nil) }
            .to raise_error(FrozenError)
          expect(values(buffers)).to eq([[1], [2]])
        end

        it "refuses a root that is no rank", :bad_input do
          buffers = on_device([[1], [2]])
          [2, -1, nil].each do |root|
            refusal = [ArgumentError, "Invalid GPU index: #{root.inspect}. Valid: 0-1"]
            expect { tree_of(kind, 2).reduce(**summing(buffers), root:) }.to raise_error(*refusal)
            expect { tree_of(kind, 2).broadcast(buffer: buffers[0], buffers:, size: 4, root:, streams: nil) }.to raise_error(*refusal)
          end
        end
      end
    end

    context "with ReductionOps on #{mode.name}", mode.metadata do
      %i[float32 float16 bfloat16 int64 uint8].each do |dtype|
        it "combines #{dtype} by every op, of which avg only adds" do
          random = Random.new(5)
          binaries = Array.new(2) { Reference.pack(Reference.codes(dtype, random), dtype) }
          one, two, result = [*binaries, binaries.first].map { C::Buffer.from_binary(_1, dtype:, device:) }
          ops::OPS.each do |op|
            expected = Reference.reduce(binaries.map { Reference.unpack(_1, dtype) }, dtype, op == :avg ? :sum : op)
            expect(ops.public_send(op, one.address, two.address, result.address, one.size, dtype)).to eq(result.address)
            expect(Reference.exact(result.to_a)).to eq(Reference.exact(expected))
          end
          expect([one, two].map(&:to_binary)).to eq(binaries)
        end
      end

      [[0, 4, 0], [0, 4, 4], [0, 0, 0], [0, 0, 4], [0, 2, 1], [1, 4, 0], [1, 0, 1]].each do |offsets|
        it "multiplies operands at #{offsets.first(2)} into #{offsets.last} of one buffer, on a stream" do
          given = [2, 3, 5, 7, 11, 13, 17, 19]
          whole, = on_device([given])
          stream = C::Stream.new(device:)
          ops.execute(:prod, *offsets.map { whole.slice(_1, 4) }, 4, :float32, stream)
          stream.synchronize
          given[offsets.last, 4] = given[offsets[0], 4].zip(given[offsets[1], 4]).map { _1.inject(:*) }
          expect(whole.to_a).to eq(given)
        end
      end

      it "takes only count elements, and ignores the participants" do
        one, two, result = on_device([[1, 2], [3, 4], [0, 0]])
        ops.sum(one, two, result, 0, :float32)
        expect(ops.avg(one, two, result, 1, :float32, nil, 2).to_a).to eq([4, 0])
      end

      it "names what is wrong, and writes nothing", :bad_input do
        buffers = on_device([[1, 2], [3, 4], [0, 0]])
        { [:xor, 2, :float32] => /Invalid reduction op: xor/, [:sum, -1, :float32] => /count must be/, [:sum, 3, :float32] => /12/,
          [:sum, 2, :float] => /Invalid dtype: :float\./, [:min, 1, :complex64] => /complex64/ }.each do |(op, *rest), message|
          expect { ops.execute(op, *buffers, *rest) }.to raise_error(ArgumentError, message)
        end
        expect(buffers.last.to_a).to eq([0, 0])
      end
    end
  end

  it "reads frozen operands, and a frozen source" do
    one, two = [[1, 2], [3, 4]].map { _1.pack("f*").freeze }
    expect(ops.sum(one, two, "\0".b * 8, 2, :float32).unpack("f*")).to eq([4, 6])
    copy = "\0".b * 8
    tree_of(:Tree, 2).broadcast(buffer: one, buffers: [nil, copy], size: 8, root: 0, streams: nil)
    expect(copy).to eq(one)
  end

  it "works in a forked child, after the parent" do
    add = -> { ops.sum(*on_device([[1], [2], [0]]), 1, :float32).to_a }
    expect([add.call, in_child(&add)]).to eq([[3], "[3.0]"])
  end

  context "with another library's GPU memory", Helpers::GPU_MODES.first.metadata do
    it "all-reduces by its addresses" do
      foreign = rows(3, 1001).map { Cuda::Tensor.new(_1, 0) }
      ring_of(3).all_reduce(buffers: foreign.map { FFI::Pointer.new(_1.data_ptr) }, sizes: [4004] * 3, dtype: :float32, op: :sum, streams: nil)
      expect(values(foreign)).to all(eq(sum_of(rows(3, 1001))))
    ensure
      foreign&.each(&:free)
    end

    it "refuses host memory beside it", :bad_input do
      mixed = [C::Buffer.zeros(1), *on_device([[1], [2]])]
      expect { ring_of(3).all_reduce(**summing(mixed)) }.to raise_error(ArgumentError, /all be on GPUs or all on the host/)
      expect { ops.sum(*mixed, 1, :float32) }.to raise_error(ArgumentError, /on one device, but are on \[:cpu, 0, 0\]/)
    end
  end
end
