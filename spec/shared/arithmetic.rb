# frozen_string_literal: true

RSpec.shared_examples "exact arithmetic" do
  def buffers_of(comm, codes, dtype)
    codes.zip(comm.devices).map { |row, device| C::Buffer.from_binary(Reference.pack(row, dtype), dtype:, device:) }
  end

  def exact(buffer) = Reference.exact(Reference.unpack(buffer.to_binary, buffer.dtype))

  def expect_reference_bits(comm, codes, dtype, op, algorithm)
    numbers = codes.map { |row| row.map { |code| Reference.decode(code, dtype) } }
    results = comm.all_reduce(buffers_of(comm, codes, dtype), op:, algorithm:)
    expect(exact(results.first)).to eq(Reference.exact(Reference.reduce(numbers, dtype, op))), "#{op} of #{dtype} differs"
    expect(results.map(&:to_binary).uniq.size).to eq(1)
  end

  def random_codes(ranks, dtype, seed = 1) = Random.new(seed).then { |random| Array.new(ranks) { Reference.codes(dtype, random) } }

  Reference::DTYPES.each do |dtype|
    it "folds #{dtype} in rank order, to the bit, for every op" do
      [2, 7].each do |ranks|
        comm = communicator(ranks, reproducible: true)
        Reference::OPS.each { |op| expect_reference_bits(comm, random_codes(ranks, dtype), dtype, op, :auto) }
      end
    end

    it "reduces #{dtype} under every plan, where the order cannot matter" do
      comm = communicator(5)
      ops = Reference::FLOATS.key?(dtype) ? %i[min max] : %i[sum prod min max]
      ops.zip(Helpers::PLANS.cycle) { |op, plan| expect_reference_bits(comm, random_codes(5, dtype), dtype, op, plan) }
    end

    it "averages #{dtype} in reduce and reduce_scatter too" do
      comm = communicator(3)
      codes = random_codes(3, dtype)
      expected = Reference.exact(Reference.reduce(codes.map { |row| row.map { Reference.decode(_1, dtype) } }, dtype, :avg))
      tensors = buffers_of(comm, codes, dtype)
      expect(comm.reduce_scatter(tensors, op: :avg, algorithm: :direct).flat_map { exact(_1) }).to eq(expected)
      expect(exact(comm.reduce(tensors, root: 1, op: :avg, algorithm: :direct))).to eq(expected)
    end
  end

  Reference::FLOATS.each_key do |dtype|
    it "sums, multiplies and averages #{dtype} under every plan" do
      comm = communicator(4)
      given = Array.new(4) { |rank| Array.new(37) { |index| ((index >> rank) & 1) + 1.0 } }
      Helpers::PLANS.product(%i[sum prod avg]).each do |algorithm, op|
        expect(values(comm.all_reduce(comm.buffers(given, dtype:), op:, algorithm:))).to all(eq(Reference.reduce(given, dtype, op)))
      end
    end
  end

  %i[bfloat16 float8_e4m3 float8_e5m2].each do |dtype|
    it "gives the same #{dtype} bits with the kernels for older GPUs", gpus: 1 do
      comm = communicator(3, env: { "IGNIS_KERNELS" => "portable" })
      Reference::OPS.each { |op| expect_reference_bits(comm, random_codes(3, dtype, 2), dtype, op, :direct) }
    end
  end

  it "averages 64 extreme integers with no overflow" do
    comm = communicator(64)
    { int8: [-128, 127], uint16: [0, 65_535], int32: [-2**31, (2**31) - 1], int64: [-2**63, (2**63) - 1],
      uint64: [0, (2**64) - 1] }.each do |dtype, (low, high)|
      given = Array.new(64) { |rank| [low, high, rank.zero? ? high - 1 : high, rank.zero? ? low + 1 : low] }
      expect(comm.all_reduce(comm.buffers(given, dtype:), op: :avg).last.to_a).to eq(Reference.reduce(given, dtype, :avg))
    end
  end

  it "leaves every rank with the same bits, and close to the true sum, under every algorithm" do
    comm = communicator(6)
    random = Random.new(3)
    given = Array.new(6) { Array.new(1001) { random.rand(-1.0..1.0) } }
    Helpers::ALGORITHMS.each do |algorithm|
      results = comm.all_reduce(comm.buffers(given), algorithm:)
      expect(results.map(&:to_binary).uniq.size).to eq(1)
      expect(results.first.to_a.zip(sum_of(given)).map { |got, sum| (got - sum).abs }.max).to be < 2e-6
    end
  end

  it "refuses an integer average under a plan, naming :auto" do
    comm = communicator(2)
    tensors = comm.buffers([[1], [3]], dtype: :int32)
    Helpers::PLANS.each do |algorithm|
      expect { comm.all_reduce(tensors, op: :avg, algorithm:) }.to raise_error(ArgumentError, /:auto/)
    end
    expect(values(tensors)).to eq([[1], [3]])
  end
end
