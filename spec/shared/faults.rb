# frozen_string_literal: true

RSpec.shared_examples "the faults of other libraries" do
  def reduced(given, dtype, op, **options)
    comm = communicator(given.size)
    values(comm.all_reduce(comm.buffers(given.map { [_1] }, dtype:), op:, **options)).flatten.uniq
  end

  def repeated(unit, count, device)
    C::Buffer.from_binary((unit.pack("f*") * ((count / unit.size) + 1)).byteslice(0, 4 * count), device:)
  end

  it "does not round at each hop" do
    expect(reduced([256, 1, 1], :bfloat16, :sum)).to eq([258])
  end

  it "does not hold an average's scale in the element type" do
    expect([reduced([3, 3, 3], :bfloat16, :avg), reduced([60_000, 60_000], :float16, :avg)]).to eq([[3], [60_000]])
  end

  it "takes the exact mean of integers" do
    means = [[[-4, -6], :int8], [[100, 100], :int8], [[-3, -4], :int32]].flat_map { |given, dtype| reduced(given, dtype, :avg) }
    expect(means).to eq([-5, 100, -3])
  end

  it "keeps a NaN in any order and algorithm" do
    comm = communicator(4)
    orders = [1, Float::NAN, 3, 4].permutation.to_a.transpose
    Helpers::ALGORITHMS.product(%i[min max]).each do |algorithm, op|
      expect(values(comm.all_reduce(comm.buffers(orders), op:, algorithm:)).flatten).to all(be_nan)
    end
  end

  (1..9).each do |ranks|
    it "forgets no tail on #{ranks} ranks" do
      comm = communicator(ranks)
      given = rows(ranks, (8192 * ranks) + 1).map { _1.pack("f*") }
      sum = sum_of(given.map { _1.unpack("f*") }).pack("f*")
      counts = [1, ranks - 1, 5, 17, 65, 257, 1025, (4 * ranks) + 1, (1024 * ranks) + 1, (8192 * ranks) + 1]
      counts.product(Helpers::ALGORITHMS).each do |count, algorithm|
        tensors = given.zip(comm.devices).map { |binary, device| C::Buffer.from_binary(binary[0, 4 * count], device:) }
        results = comm.all_reduce(tensors, algorithm:).map(&:to_binary)
        expect(results.all?(sum[0, 4 * count])).to be(true), "#{count} elements by #{algorithm}"
      end
    end
  end

  { "element 1" => [1] * 8, "a different element on each rank" => [*1..8] }.each do |name, starts|
    it "reduces 10,556,587 floats that start at #{name}, and touches nothing beside them", :slow do
      comm = communicator(8)
      count = 10_556_587
      whole = starts.zip(comm.devices).map { |start, device| C::Buffer.empty(start + count + 9, device:).fill(-1) }
      views = whole.zip(starts).map { |buffer, start| buffer.slice(start, count) }
      views.each_with_index { |view, rank| view.copy_from(repeated(numbers(rank, 1009), count, :cpu)) }
      sum = repeated(sum_of(rows(8, 1009)), count, :cpu).to_binary
      expect(comm.all_reduce(views).map { _1.to_binary == sum }).to all(be(true))
      expect(whole.zip(starts).flat_map { |buffer, start| buffer.slice(0, start).to_a + buffer.slice(start + count, 9).to_a }).to all(eq(-1))
    end
  end

  %i[uint8 int16 float32 float64].product(Helpers::ALGORITHMS).each do |dtype, algorithm|
    it "reduces and moves #{dtype} at odd addresses by #{algorithm}" do
      comm = communicator(3)
      given = rows(3, 4999).map { |row| row.map { _1 % 80 } }
      [[1, 1, 1], [0, 1, 2], [2, 4, 6]].each do |starts|
        padded = ->(list) { list.zip(starts).map { |row, start| ([99] * start) + row + [99, 99] } }
        whole = comm.buffers(padded.call(given), dtype:)
        views = whole.zip(starts).map { |buffer, start| buffer.slice(start, 4999) }
        comm.reduce(views, root: 1, algorithm:)
        comm.broadcast!(views, root: 1, algorithm:)
        expect(values(whole)).to eq(padded.call([sum_of(given)] * 3))
      end
    end
  end

  it "moves 2^31 + 16 bytes", :slow do
    comm = communicator(2)
    tensors = comm.devices.map { |device| C::Buffer.zeros((2**31) + 16, dtype: :uint8, device:) }
    tensors[0].slice((2**31) + 15, 1).fill(42)
    expect(comm.broadcast!(tensors)[1].slice((2**31) + 14, 2).to_a).to eq([0, 42])
  ensure
    tensors&.each(&:free)
  end

  it "takes empty tensors in every collective, and works afterwards" do
    comm = communicator(3)
    none = -> { comm.buffers([[]] * 3) }
    Helpers::ALGORITHMS.each do |algorithm|
      lists = [comm.all_reduce(none.call, algorithm:), comm.broadcast(none.call[0], algorithm:),
               comm.broadcast!(none.call, algorithm:), comm.reduce_scatter(none.call, algorithm:),
               comm.all_gather(none.call, into: none.call, algorithm:), comm.gather(none.call, algorithm:),
               comm.scatter([none.call[0]] * 3, algorithm:), *comm.all_gather(none.call, algorithm:),
               *comm.all_to_all(none.call.map { [_1] * 3 }, algorithm:)]
      expect(values(lists)).to all(eq([[]] * 3))
      expect([comm.reduce(none.call, algorithm:).to_a, comm.all_reduce_many([[]] * 3, algorithm:)]).to eq([[], [[]] * 3])
      comm.send(none.call[0], dest_rank: 1, algorithm:)
      comm.recv(none.call[1], src_rank: 0, dst_rank: 1, algorithm:)
    end
    expect(values(comm.all_reduce(comm.buffers([[1], [2], [3]])))).to all(eq([6]))
  end

  it "refuses a strided view", :bad_input do
    comm = communicator(1)
    matrix, = comm.buffers([[1, 2, 3, 4]])
    column = duck(data_ptr: matrix.address, nbytes: 8, contiguous?: false)
    expect { comm.all_reduce(column) }.to raise_error(ArgumentError, /not contiguous/)
  end

  it "does not take a tensor's elements for its bytes" do
    comm = communicator(2)
    buffers = comm.buffers(rows(2, 8))
    comm.all_reduce(buffers.map { duck(device_ptr: _1.address, size: 8, nbytes: 32) })
    expect(values(buffers)).to all(eq(sum_of(rows(2, 8))))
  end
end
