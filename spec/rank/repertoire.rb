# frozen_string_literal: true

# A tensor in memory from cuMemAlloc, as another library's would be.
def foreign(numbers, device: comm.device) = Cuda::Tensor.new(numbers, device)

# Every collective that is given its outputs, for processes of one rank. All tensors lie in one allocation of another library's,
# with gaps between them, so that one copy fills them and one more shows every byte that a call has written.
class Repertoire
  CALLS = %i[all_reduce all_reduce_into reduce reduce_scatter reduce_scatter_in_place broadcast broadcast_into all_gather
             all_gather_in_place all_to_all gather scatter].freeze
  FORMATS = { float32: "f*", uint8: "C*" }.freeze
  PERIOD = 37
  JUNK = 255

  # Each part of a call has +count+ elements, and each tensor starts +lead+ elements after an aligned address. The block allocates.
  def initialize(comm, count, dtype: :float32, lead: 0, calls: CALLS)
    @comm, @count, @dtype, @lead, @calls = comm, count, dtype, lead, calls # rubocop:disable Style/ParallelAssignment
    @stride = (((comm.size * count) + lead) / 16 * 16) + 32
    nbytes = 2 * calls.size * @stride * Reference.bits(dtype) / 8
    owner = block_given? ? yield(nbytes) : Cuda::Tensor.new([0] * (nbytes / 4), comm.device, fill: false).data_ptr
    @memory = C::Buffer.wrap(owner, dtype:, nbytes:)
  end

  # Gives the inputs the numbers of that round, and the outputs junk.
  def fill(round)
    @round = round
    tap { @memory.copy_from(@calls.map { image(data(me, whole), []) }.join) }
  end

  def make(**options)
    @calls.each_with_index do |call, index|
      @input, @output = [0, 1].map { @memory.slice((((2 * index) + _1) * @stride) + @lead, whole) }
      __send__(call, **options)
    end
    self
  end

  # The calls that have left a wrong byte in or beside their tensors.
  def wrong
    found = @memory.to_binary
    share = found.bytesize / @calls.size
    @calls.reject.with_index { |call, index| found.byteslice(index * share, share) == image(*expected(call)) }
  end

  private

  def me = @comm.rank
  def root = @comm.size - 1
  def everyone = (0...@comm.size)
  def whole = @comm.size * @count
  def part(tensor, index = 0) = tensor.slice(index * @count, @count)
  def parts(tensor) = everyone.map { part(tensor, _1) }

  def all_reduce(**options) = @comm.all_reduce(part(@input), **options)
  def all_reduce_into(**options) = @comm.all_reduce(part(@input), into: part(@output), **options)
  def reduce(**options) = @comm.reduce(part(@input), root:, into: part(@output), **options)
  def reduce_scatter(**options) = @comm.reduce_scatter(@input, into: part(@output), **options)
  def reduce_scatter_in_place(**options) = @comm.reduce_scatter(@input, into: part(@input, me), **options)
  def broadcast(**options) = @comm.broadcast!(part(@input), root:, **options)
  def broadcast_into(**options) = @comm.broadcast(part(@input), root:, into: part(@output), **options)
  def all_gather(**options) = @comm.all_gather(part(@input, me), into: @output, **options)
  def all_gather_in_place(**options) = @comm.all_gather(part(@input, me), into: @input, **options)
  def all_to_all(**options) = @comm.all_to_all(parts(@input), parts(@output), **options)
  def gather(**options) = @comm.gather(part(@input, me), root:, into: parts(@output), **options)
  def scatter(**options) = @comm.scatter((parts(@input) if me == root), root:, into: part(@output), **options)

  def period(rank) = Array.new(PERIOD) { |index| ((index * 7) + (rank * 13) + @round) % 31 }
  def repeat(numbers, size, start) = numbers.rotate(start).pack(FORMATS[@dtype]).then { (_1 * ((size / PERIOD) + 1))[0, size * width] }
  def width = Reference.bits(@dtype) / 8
  def data(rank, size = @count, index = 0) = repeat(period(rank), size, index * @count)
  def sums(index = 0) = repeat(everyone.map { period(_1) }.transpose.map(&:sum), @count, index * @count)
  def gathered = everyone.map { data(_1, @count, _1) }
  def junk(size) = [JUNK].pack(FORMATS[@dtype]) * size
  def image(input, outputs) = [input, outputs.join].map { junk(@lead) + _1 + junk(@stride - @lead - (_1.bytesize / width)) }.join

  # The input after a call, and the parts that the output starts with.
  def expected(call)
    index, result = { all_reduce: [0, sums], reduce_scatter_in_place: [me, sums(me)], broadcast: [0, data(root)],
                      all_gather_in_place: [0, gathered.join] }[call]
    return [data(me, whole), outputs(call)] unless index

    [data(me, whole).tap { _1[index * @count * width, result.bytesize] = result }, []]
  end

  def outputs(call)
    return [] if %i[reduce gather].include?(call) && me != root

    { all_reduce_into: [sums], reduce: [sums], reduce_scatter: [sums(me)], broadcast_into: [data(root)], all_gather: gathered,
      all_to_all: everyone.map { data(_1, @count, me) }, gather: gathered, scatter: [data(root, @count, me)] }.fetch(call)
  end
end
