# frozen_string_literal: true

# One random call, checked against plain Ruby. Every process draws the same call from the seed, and then its own
# kinds of tensor, outputs and way of waiting. Some calls are made again, on new tensors of the same kinds.
class Trial
  CALLS = %i[all_reduce all_reduce_many reduce reduce_scatter broadcast all_gather all_gather_into all_to_all
             all_to_all_into gather scatter exchange].freeze
  FORMATS = { float32: "f*", float64: "d*", int32: "l*", int16: "s*" }.freeze
  # Tensors repeat with this period, so that Ruby can work out a large one quickly.
  PERIOD = 37

  def initialize(comm, seed, largest: 3000, algorithms: C::ALGORITHMS)
    @comm = comm
    @random = Random.new(seed)
    @own_seed = (seed * 64) + comm.rank
    @call, @algorithm, @dtype, @op = [CALLS, algorithms, FORMATS.keys, %i[sum max min]].map { _1.sample(random: @random) }
    @root = @random.rand(comm.size)
    @counts = Array.new(comm.size**2) { @random.rand([2, 40, 700, largest].sample(random: @random)) }
    @buffers_only = @random.rand(3).zero?
    @rounds = @random.rand(4).zero? ? 2 : 1
    @foreign = []
  end

  def run
    # The first round's results are kept, so that the second's tensors have other addresses.
    Array.new(@rounds) { |round| check(*make_round(round)) }
    free
  end

  private

  def free = @foreign.each(&:free)
  def gives_outputs? = @own.rand(2).zero?

  # Makes the call. Returns its results, and what they should be.
  def make_round(round)
    @round = round
    @own = Random.new(@own_seed)
    __send__(@call)
  end

  def check(found, expected)
    wrong = found.size != expected.size || found.zip(expected).any? { |tensor, binary| tensor.to_binary != binary }
    wrong ? raise("wrong result of #{@call} by #{@algorithm}, #{@op} of #{@counts.first} #{@dtype}") : found
  end

  def everyone = (0...@comm.size)
  def mine = @comm.local_ranks
  def count = @counts.first
  def period(salt) = Array.new(PERIOD) { |index| ((index * 7) + (salt * 13) + @round) % 101 }
  def repeat(numbers, size) = (numbers.pack(FORMATS[@dtype]) * ((size / PERIOD) + 1))[0, size * Reference.bits(@dtype) / 8]
  def data(salt, size = count) = repeat(period(salt), size)
  def reduced(size = count, offset = 0) = repeat(everyone.map { period(_1) }.transpose.map(&@op).rotate(offset), size)

  # A Buffer, or a view of another library's memory; either perhaps at an odd element.
  def tensor(rank, binary)
    device = @comm.devices[mine.index(rank)]
    padded = data(0, lead = @own.rand(3)) + binary
    whole = @buffers_only || @own.rand(2).zero? ? C::Buffer.from_binary(padded, dtype: @dtype, device:) : foreign(padded, device)
    whole.slice(lead, whole.size - lead)
  end

  def foreign(binary, device)
    return C::Buffer.wrap(binary, dtype: @dtype) if device == :cpu

    @foreign << Cuda::Tensor.new([0] * ((binary.bytesize / 4) + 1), device, fill: false)
    C::Buffer.wrap(@foreign.last, dtype: @dtype, nbytes: binary.bytesize).copy_from(binary)
  end

  def inputs(&size) = mine.map { |rank| tensor(rank, data(rank, size ? yield(rank) : count)) }
  def junk(rank, size) = tensor(rank, data(99, size))

  # Makes the call in one of three ways, and waits for it.
  def make(name, *arguments, **options)
    way = %i[plain plain async stream].sample(random: @own)
    stream = C::Stream.new(device: @comm.device) if way == :stream
    result = @comm.public_send(name, *arguments, **options, algorithm: @algorithm, stream:, async: way == :async)
    stream&.synchronize&.destroy!
    way == :async ? result.value : result
  end

  # Nil for a call in place, and else the inputs themselves or new tensors.
  def outputs_for(tensors)
    [-> {}, -> {}, -> { tensors }, -> { mine.zip(tensors).map { |rank, like| junk(rank, like.size) } }].sample(random: @own).call
  end

  def all_reduce
    tensors = inputs
    into = outputs_for(tensors)
    results = make(:all_reduce, tensors, op: @op, into:)
    results.equal?(tensors) ? [results, mine.map { reduced }] : [results + tensors, mine.map { reduced } + mine.map { data(_1) }]
  end

  def all_reduce_many
    sizes = @counts.first(5)
    into = mine.map { |rank| sizes.map { junk(rank, _1) } } if @own.rand(3).zero?
    lists = sizes.map { |size| inputs { size } }.transpose
    [make(:all_reduce_many, lists, op: @op, into:).flatten, mine.flat_map { sizes.map { reduced(_1) } }]
  end

  def reduce
    tensors = inputs
    result = make(:reduce, tensors, root: @root, op: @op, into: outputs_for(tensors))
    kept = mine.zip(tensors).reject { |_, tensor| tensor.equal?(result) }
    [[result, *kept.map(&:last)].compact, [(reduced if mine.include?(@root)), *kept.map { data(_1.first) }].compact]
  end

  def reduce_scatter
    share = count.fdiv(@comm.size).ceil
    ranges = mine.map { |rank| [[rank * share, count].min, (count - (rank * share)).clamp(0, share)] }
    tensors = inputs
    own = tensors.zip(ranges).map { |tensor, range| tensor.slice(*range) }
    into = [nil, own, mine.zip(ranges).map { |rank, range| junk(rank, range.last) }].sample(random: @own)
    [make(:reduce_scatter, tensors, op: @op, into:), ranges.map { |offset, size| reduced(size, offset) }]
  end

  def broadcast
    tensors = inputs
    into = outputs_for(tensors)
    [into ? make(:broadcast, tensors, root: @root, into:) : make(:broadcast!, tensors, root: @root), mine.map { data(@root) }]
  end

  def ragged = everyone.map { data(_1, @counts[_1]) }
  def all_gather = [make(:all_gather, inputs { @counts[_1] }).flatten, ragged * mine.size]

  def all_gather_into
    into = mine.map { junk(_1, @counts.first(@comm.size).sum) }
    own = mine.zip(into).map { |rank, whole| whole.slice(@counts.first(rank).sum, @counts[rank]).copy_from(ragged[rank]) } if @own.rand(2).zero?
    [make(:all_gather, own || inputs { @counts[_1] }, into:), [ragged.join] * mine.size]
  end

  def pair(from, to) = ((from * @comm.size) + to).then { |index| data(index, @counts[index]) }
  def outgoing = mine.map { |from| everyone.map { |to| tensor(from, pair(from, to)) } }
  def incoming = mine.flat_map { |to| everyone.map { |from| pair(from, to) } }
  def all_to_all = [make(:all_to_all, outgoing).flatten, incoming]

  def all_to_all_into
    into = mine.map { |to| everyone.map { |from| junk(to, @counts[(from * @comm.size) + to]) } }
    make(:all_to_all, outgoing, into)
    [into.flatten, incoming]
  end

  def gather
    into = everyone.map { junk(mine.include?(@root) ? @root : mine.first, @counts[_1]) } if gives_outputs?
    [make(:gather, inputs { @counts[_1] }, root: @root, into:) || [], mine.include?(@root) ? ragged : []]
  end

  def scatter
    parts = ragged.map { tensor(@root, _1) } if mine.include?(@root)
    into = mine.map { junk(_1, @counts[_1]) } if gives_outputs?
    [make(:scatter, parts, root: @root, into:), ragged.values_at(*mine)]
  end

  def exchange
    to, from = [@root, -@root].map { |step| mine.map { (_1 + step) % @comm.size } }
    into = mine.zip(from).map { |rank, sender| junk(rank, @counts[sender]) }
    [make(:exchange, inputs { @counts[_1] }, to:, into:, from:), ragged.values_at(*from)]
  end
end
