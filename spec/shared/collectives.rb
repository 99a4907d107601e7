# frozen_string_literal: true

RSpec.shared_examples "every collective" do |ranks|
  # Tiles this small put even a hundred elements through several.
  let(:comm) { communicator(ranks, env: { "IGNIS_TILE_BYTES" => "128" }) }
  let(:given) { rows(ranks, 103) }
  let(:ragged) { Array.new(ranks) { |rank| numbers(rank, [45, 0, 7, 100][rank % 4]) } }
  let(:root) { ranks - 1 - (ranks / 3) }

  def zeros(sizes) = sizes.zip(comm.devices).map { |size, device| C::Buffer.zeros(size, device:) }

  it "all-reduces in place, again and again" do
    tensors = comm.buffers(given)
    expect(comm.all_reduce(tensors, algorithm:)).to be(tensors)
    expect(values(tensors)).to all(eq(sum_of(given)))
    expect(values(comm.all_reduce(tensors, algorithm:))).to all(eq(sum_of(given).map { _1 * ranks }))
  end

  it "all-reduces many tensors of mixed sizes and dtypes" do
    shapes = [[3, :float32], [0, :float32], [70, :int32], [129, :float32], [1, :float64], [33, :float32]]
    lists = shapes.map { |size, dtype| comm.buffers(rows(ranks, size), dtype:) }.transpose
    expect(comm.all_reduce_many(lists, algorithm:)).to be(lists)
    expect(values(lists)).to all(eq(shapes.map { |size, _| sum_of(rows(ranks, size)) }))
  end

  it "broadcasts to new Buffers, and in place" do
    tensors = comm.buffers(given)
    copies = comm.broadcast(tensors[root], root:, algorithm:)
    expect([values(copies), copies.map(&:device)]).to eq([[given[root]] * ranks, comm.devices])
    expect(copies[root].address).to eq(tensors[root].address)
    expect(values(comm.broadcast!(tensors, root:, algorithm:))).to all(eq(given[root]))
  end

  it "reduces to the root and leaves the others unchanged" do
    tensors = comm.buffers(given)
    expect(comm.reduce(tensors, root:, algorithm:)).to be(tensors[root])
    expect(values(tensors)).to eq(given.dup.fill(sum_of(given), root, 1))
  end

  it "all-reduces, reduces and broadcasts into other tensors, and leaves the inputs unchanged" do
    tensors = comm.buffers(given)
    into = zeros([103] * ranks)
    expect(values(comm.all_reduce(tensors, into:, algorithm:) & into)).to eq([sum_of(given)] * ranks)
    expect(comm.broadcast(tensors[root], root:, into:, algorithm:)).to be(into)
    expect(values(into)).to all(eq(given[root]))
    expect(comm.reduce(tensors, root:, into: into[root], algorithm:)).to be(into[root])
    expect([values(into), values(tensors)]).to eq([([given[root]] * ranks).fill(sum_of(given), root, 1), given])
    expect(values(comm.all_reduce(tensors, into: tensors, algorithm:))).to all(eq(sum_of(given)))
  end

  it "all-gathers tensors of different sizes" do
    gathered = comm.all_gather(comm.buffers(ragged), algorithm:)
    expect(values(gathered)).to eq([ragged] * ranks)
    expect(gathered.map { |list| list.map(&:device).uniq }).to eq(comm.devices.map { [_1] })
  end

  it "all-gathers into a concatenation, also from each rank's own range of it" do
    outs = zeros([ragged.flatten.size] * ranks)
    expect(values(comm.all_gather(comm.buffers(ragged), into: outs, algorithm:))).to all(eq(ragged.flatten))
    own = outs.map.with_index { |out, rank| out.fill(0).slice(ragged.first(rank).flatten.size, ragged[rank].size) }
    own.zip(ragged) { |slice, numbers| slice.copy_from(numbers) }
    expect(values(comm.all_gather(own, into: outs, algorithm:))).to all(eq(ragged.flatten))
  end

  it "reduce-scatters to new Buffers, and to each rank's own range of its input" do
    shards = sum_of(given).each_slice(103.fdiv(ranks).ceil).to_a.values_at(0...ranks).map(&:to_a)
    tensors = comm.buffers(given)
    expect([values(comm.reduce_scatter(tensors, algorithm:)), values(tensors)]).to eq([shards, given])
    own = tensors.map.with_index { |tensor, rank| tensor.slice(*comm.shard_range(103, rank)) }
    expect(values(comm.reduce_scatter(tensors, into: own, algorithm:))).to eq(shards)
  end

  it "moves all to all, each pair its own size" do
    pairs = Array.new(ranks) { |src| Array.new(ranks) { |dst| numbers((src * ranks) + dst, ((src * 31) + (dst * 17) + 5) % 41) } }
    sent = pairs.zip(comm.devices).map { |list, device| list.map { C::Buffer.from(_1, device:) } }
    received = comm.all_to_all(sent, algorithm:)
    expect(values(received)).to eq(pairs.transpose)
    received.flatten.each { _1.fill(0) }
    expect([comm.all_to_all(sent, received, algorithm:), values(received)]).to eq([nil, pairs.transpose])
    expect(values(comm.all_to_all(received, into: sent.each { |list| list.each { _1.fill(0) } }, algorithm:))).to eq(pairs)
  end

  it "gathers and scatters" do
    gathered = comm.gather(comm.buffers(ragged), root:, algorithm:)
    expect([values(gathered), gathered.map(&:device).uniq]).to eq([ragged, [comm.devices[root]]])
    scattered = comm.scatter(gathered, root:, algorithm:)
    expect([values(scattered), scattered.map(&:device)]).to eq([ragged, comm.devices])
    expect(values(comm.gather(scattered, root:, into: gathered.each { _1.fill(0) }, algorithm:))).to eq(ragged)
    expect(values(comm.scatter(gathered, root:, into: zeros(ragged.map(&:size)), algorithm:))).to eq(ragged)
  end

  it "exchanges round a ring" do
    into = zeros([103] * ranks)
    to, from = [1, -1].map { |step| comm.local_ranks.rotate(step) }
    expect(values(comm.exchange(comm.buffers(given), to:, into:, from:, algorithm:))).to eq(given.rotate(-1))
  end
end
