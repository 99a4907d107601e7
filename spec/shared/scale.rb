# frozen_string_literal: true

RSpec.shared_examples "scales, complex numbers and bools" do
  Reference::FLOATS.each_key do |dtype|
    it "scales #{dtype} in the accumulator, to the bit, for every op" do
      [1, 3].each do |ranks|
        comm = communicator(ranks, reproducible: true)
        codes = Random.new(5).then { |random| Array.new(ranks) { Reference.codes(dtype, random) } }
        numbers = codes.map { |row| row.map { Reference.decode(_1, dtype) } }
        Reference::OPS.each do |op|
          tensors = codes.zip(comm.devices).map { |row, device| C::Buffer.from_binary(Reference.pack(row, dtype), dtype:, device:) }
          found = comm.all_reduce(tensors, op:, scale: -0.3).map { Reference.exact(Reference.unpack(_1.to_binary, dtype)) }
          expect(found).to all(eq(Reference.exact(Reference.reduce(numbers, dtype, op, -0.3))))
        end
      end
    end
  end

  [1, 4].product(Helpers::ALGORITHMS).each do |ranks, algorithm|
    it "scales once in every reduction of #{ranks} ranks by #{algorithm}", :memcheck do
      comm = communicator(ranks, env: { "IGNIS_TILE_BYTES" => "128" })
      fresh = -> { comm.buffers(rows(ranks, 301)) }
      sums = sum_of(rows(ranks, 301))
      expect(values(comm.all_reduce(fresh.call, scale: 0.5, algorithm:))).to all(eq(sums.map { _1 / 2.0 }))
      expect(comm.reduce(fresh.call, root: ranks - 1, op: :avg, scale: 4r, algorithm:).to_a).to eq(sums.map { _1 * 4 / ranks })
      expect(values(comm.all_reduce_many(fresh.call.map { [_1] }, scale: 0, algorithm:)).flatten.uniq).to eq([0])
      shards = comm.reduce_scatter(tensors = fresh.call, scale: 3, algorithm:)
      expect([shards.flat_map(&:to_a), values(tensors)]).to eq([sums.map { _1 * 3 }, rows(ranks, 301)])
    end
  end

  it "tells calls on the same tensors apart by their scale" do
    comm = communicator(2)
    tensors = comm.buffers([[1], [2]])
    expect([2, nil, 0.25].map { comm.all_reduce(tensors, scale: _1).first.to_a }).to eq([[6], [12], [6]])
  end

  %i[complex128 complex64 complex32].each do |dtype|
    it "sums, averages and shards #{dtype} in whole numbers" do
      comm = communicator(2)
      given = rows(2, 14).map { |row| row.each_slice(2).map { Complex(*_1) } }
      Helpers::ALGORITHMS.each do |algorithm|
        expect(values(comm.all_reduce(comm.buffers(given, dtype:), algorithm:))).to all(eq(sum_of(given)))
        shards = comm.reduce_scatter(comm.buffers(given, dtype:), op: :avg, scale: 2, algorithm:)
        expect(values(shards)).to eq(sum_of(given).each_slice(4).to_a)
        expect(comm.all_gather(shards, algorithm:).last.map(&:dtype)).to eq([dtype] * 2)
      end
    end
  end

  it "takes the :min of bools as all and the :max as any, and moves them" do
    comm = communicator(2)
    fresh = -> { comm.buffers([[true, true, false, false], [true, false, true, false]], dtype: :bool) }
    Helpers::ALGORITHMS.each do |algorithm|
      expect(values(comm.all_reduce(fresh.call, op: :min, algorithm:))).to all(eq([true, false, false, false]))
      expect(values(comm.all_reduce(fresh.call, op: :max, algorithm:))).to all(eq([true, true, true, false]))
      expect(values(comm.broadcast(fresh.call.last, root: 1, algorithm:))).to all(eq([true, false, true, false]))
    end
  end

  it "refuses what has no meaning, and changes nothing", :bad_input do
    comm = communicator(2)
    { [:int32, 1, { scale: 0.5 }] => /needs float or complex tensors, but these are int32/, [:float32, 1, { scale: "2" }] => /real number/,
      [:float32, 1, { scale: Float::NAN }] => /finite/, [:float32, 1, { scale: 2i }] => /real number/,
      [:float16, 1, { scale: 1e-60 }] => /out of range for float32/, [:complex64, 1i, { op: :prod }] => /only op: :sum and :avg/,
      [:complex64, 1i, { op: :max }] => /only op: :sum/, [:bool, true, {}] => /only op: :min/ }.each do |(dtype, value, options), message|
      tensors = comm.buffers([[value], [value]], dtype:)
      %i[all_reduce reduce reduce_scatter].each do |call|
        expect { comm.public_send(call, tensors, **options) }.to raise_error(ArgumentError, message)
      end
      expect(values(tensors)).to all(eq([value]))
    end
  end
end
