# frozen_string_literal: true

# Every collective in a world too large for a Trial, checked against plain Ruby. The numbers depend on rank and position, and
# their sums have a closed form.
class LargeWorld
  CALLS = %i[all_reduce all_reduce_into all_reduce_many reduce broadcast all_gather all_gather_into reduce_scatter gather scatter].freeze
  PERIOD = 37

  # +count+ is the length of one rank's part. Unless +buffers+, the tensors are Strings, which other processes cannot map.
  def initialize(comm, algorithm: :auto, count: 3, buffers: true, stream: nil)
    @comm = comm
    @options = { algorithm:, stream:, dtype: :int32 }
    @count = count
    @buffers = buffers
    @root = (comm.size * 3 / 4) + 1
  end

  # The names of the calls whose results are wrong.
  def wrong(calls = CALLS)
    calls.reject do |call|
      found, expected = __send__(call)
      @options[:stream]&.synchronize
      binaries(found) == expected
    end
  end

  private

  def size = @comm.size
  def mine = @comm.local_ranks
  def long = (@count * size) + 5
  def binaries(tensors) = tensors.flatten.compact.map { _1.is_a?(String) ? _1 : _1.to_binary }
  def repeat(count, &) = (Array.new([PERIOD, count].min, &).pack("l*") * ((count / PERIOD) + 1))[0, 4 * count]
  def data(rank, count) = repeat(count) { (rank * (_1 + 2)) + _1 }
  def sum(count) = repeat(count) { (size * (size - 1) / 2 * (_1 + 2)) + (size * _1) }
  def tensor(binary, rank = mine.first) = @buffers ? C::Buffer.from_binary(binary, dtype: :int32, device: device_of(rank)) : binary
  def device_of(rank) = @comm.devices[rank - mine.first]
  def inputs(count) = mine.map { tensor(data(_1, count), _1) }
  def blanks(count) = mine.map { tensor("\xff".b * 4 * count, _1) }

  # Some ranks have a longer part than others, and some none.
  def part(rank) = data(rank, rank % 7 == 5 ? 0 : @count + (rank % 3))
  def parts = @parts ||= Array.new(size) { part(_1) }
  def own_parts = mine.map { tensor(part(_1), _1) }

  def all_reduce = [@comm.all_reduce(inputs(long), **@options), [sum(long)] * mine.size]

  def all_reduce_into
    tensors = inputs(long)
    [@comm.all_reduce(tensors, into: blanks(long), **@options) + tensors, ([sum(long)] * mine.size) + mine.map { data(_1, long) }]
  end

  def all_reduce_many
    counts = [1, long, 0, 50]
    [@comm.all_reduce_many(counts.map { inputs(_1) }.transpose, **@options), counts.map { sum(_1) } * mine.size]
  end

  def reduce = [[@comm.reduce(inputs(long), root: @root, **@options)], mine.include?(@root) ? [sum(long)] : []]
  def broadcast = [@comm.broadcast(inputs(long), root: @root, into: blanks(long), **@options), [data(@root, long)] * mine.size]
  def all_gather = [@comm.all_gather(own_parts, **@options), parts * mine.size]
  def all_gather_into = [@comm.all_gather(own_parts, into: blanks(parts.sum(&:size) / 4), **@options), [parts.join] * mine.size]

  def reduce_scatter
    whole = sum(count = (@count * size) - 1)
    [@comm.reduce_scatter(inputs(count), **@options), mine.map { whole[4 * @count * _1, 4 * @count] }]
  end

  def gather = [[@comm.gather(own_parts, root: @root, **@options)], mine.include?(@root) ? parts : []]

  def scatter
    tensors = parts.map { tensor(_1.dup, @root) } if mine.include?(@root)
    [@comm.scatter(tensors, root: @root, **@options), parts.values_at(*mine)]
  end

  def pair(from, to) = data((from * size) + to, (from + to) % 5 == 4 ? 0 : @count)

  def all_to_all
    outgoing = mine.map { |from| Array.new(size) { |to| tensor(pair(from, to), from) } }
    [@comm.all_to_all(outgoing, **@options), mine.flat_map { |to| Array.new(size) { |from| pair(from, to) } }]
  end
end
