# frozen_string_literal: true

# The group defines `tensor(rows, device)`, which makes a float32 one of the library's, and `kind`.
RSpec.shared_examples "a library's tensors" do
  let(:comm) { communicator(2) }

  def each_rank(*all) = all.zip(comm.devices).map { tensor(*_1) }
  def grid(rank, *shape) = shape.drop(1).reverse.inject(numbers(rank, shape.inject(:*))) { |list, size| list.each_slice(size).to_a }
  def be_tensors(*all) = match(all.map { be_a(kind).and have_attributes(to_a: _1) })

  it "reduces them where they lie, under every algorithm" do
    Helpers::ALGORITHMS.product([1, 70_001]).each do |algorithm, count|
      tensors = each_rank(*rows(2, count))
      expect(comm.all_reduce(tensors, algorithm:)).to be(tensors)
      expect(values(tensors)).to all(eq(sum_of(rows(2, count))))
    end
  end

  it "writes through a view at an offset, and nowhere beside it" do
    wholes = each_rank([1, 2, 3, 4, 5], [10, 20, 30, 40, 50])
    comm.all_reduce([wholes[0][1..2], wholes[1][2..3]])
    expect(values(wholes)).to eq([[1, 32, 43, 4, 5], [10, 20, 32, 43, 50]])
  end

  it "broadcasts to new ones of the same shape" do
    source = tensor(grid(0, 2, 3), comm.devices.last)
    expect(comm.broadcast(source, root: 1)).to be_tensors(grid(0, 2, 3), grid(0, 2, 3)).and end_with(be(source))
  end

  it "gathers and scatters in each sender's shape" do
    shaped = [grid(0, 2, 3), grid(1, 1, 2, 2)]
    expect(comm.all_gather(each_rank(*shaped))).to all(be_tensors(*shaped))
    expect(comm.gather(each_rank(*shaped), root: 1, async: true).value).to be_tensors(*shaped)
    expect(comm.scatter(shaped.map { tensor(_1, comm.device) })).to be_tensors(*shaped)
  end

  it "exchanges all to all in each sender's shape" do
    sent = [[[1], [[2, 3]]], [[[4], [5]], [6, 7, 8]]]
    received = comm.all_to_all(sent.zip(comm.devices).map { |list, device| list.map { tensor(_1, device) } })
    expect(received).to match(sent.transpose.map { be_tensors(*_1) })
  end

  it "gives shards of whole rows where they divide so, and flat ones otherwise" do
    expect(comm.reduce_scatter(each_rank(grid(0, 4, 3), grid(1, 4, 3)))).to be_tensors(*sum_of(rows(2, 12)).each_slice(3).each_slice(2))
    expect(comm.reduce_scatter(each_rank(grid(0, 3, 3), grid(1, 3, 3)))).to be_tensors(*sum_of(rows(2, 9)).each_slice(5))
  end

  it "mixes with Buffers, and gives each rank its own kind" do
    own, other = comm.all_gather([tensor([[1, 2]], comm.device), C::Buffer.from([3], device: comm.devices.last)])
    expect([own, other]).to match([be_tensors([[1, 2]], [3]), all(be_a(C::Buffer))])
  end

  it "refuses a column and a transposed matrix, and a frozen one that would be written", :bad_input do
    matrices = each_rank(grid(0, 2, 2), grid(1, 2, 2))
    [matrices.map { _1[0..1, 0] }, matrices.map { _1.transpose(1, 0) }].each do |strided|
      expect { comm.all_reduce(strided) }.to raise_error(ArgumentError, /not contiguous. Pass \w+\.(dup|contiguous)/)
    end
    expect { comm.all_reduce(matrices.tap { _1.last.freeze }) }.to raise_error(FrozenError, /writable copy/)
    expect(comm.reduce(matrices).to_a.flatten).to eq(sum_of(rows(2, 4)))
  end

  it "keeps them alive and in reach under GC stress", :slow do
    wrapped = each_rank([1, 2], [3, 4]).map { C::Buffer.wrap(_1) }
    GC.start
    with_gc_stress { comm.all_reduce(wrapped) }
    expect(values(wrapped)).to all(eq([4, 6]))
  end

  context "with several processes" do
    # `make` there is what `tensor` is here.
    let(:crew) { standing_crew(3).tap { _1.run(maker) } }

    it "reduces them, beside a Buffer" do
      expect(crew.run(<<~RUBY)).to all(eq([[6.0], [6.0]]))
        [3, 500_000].map { |count| comm.all_reduce(rank == 1 ? buffer([2] * count) : make([rank + 1] * count)).to_a.uniq }
      RUBY
    end

    ["", ", async: true", ", stream: C::Stream.new(device: comm.device)"].each do |way|
      it "returns the library's kind in each sender's shape#{way}" do
        found = crew.run(<<~RUBY)
          calls = [comm.all_gather(make([[rank, 7]] * (rank + 1))#{way}), comm.gather(make([[[rank]]]), root: 1#{way}),
                   comm.scatter((Array.new(3) { make([[_1], [8]]) } if rank == 2), root: 2#{way}), comm.all_to_all(Array.new(3) { make([[rank] * (_1 + 1)]) }#{way})]
          results = calls.map { _1.is_a?(C::Work) ? _1.value : _1 }
          [values(results), results.flatten.compact.map { _1.class.name }.uniq]
        RUBY
        expect(found).to eq(Array.new(3) do |rank|
          gathered = [[[[0]]], [[[1]]], [[[2]]]] if rank == 1
          [[Array.new(3) { [[_1, 7]] * (_1 + 1) }, gathered, [[[rank], [8]]], Array.new(3) { [[_1] * (rank + 1)] }], [kind.name]]
        end)
      end
    end

    it "gives a process with a Buffer its Buffers, and the others that one's elements flat" do
      found = crew.run("comm.all_gather(rank == 1 ? buffer([5, 6]) : make([[rank]])).then { [values(_1), _1.map { |one| one.class.name }.uniq] }")
      expect(found).to eq([[[[[0]], [5, 6], [[2]]], [kind.name]], [[[0], [5, 6], [2]], [C::Buffer.name]], [[[[0]], [5, 6], [[2]]], [kind.name]]])
    end

    it "tells the others of a tensor that it refuses" do
      outcomes = crew.try("comm.all_gather(make([[1, 2], [3, 4]]).then { rank == 2 ? _1.transpose(1, 0) : _1 })")
      expect(outcomes).to match([*[have_raised("MismatchError", /rank 2 refused.*not contiguous/)] * 2, have_raised("ArgumentError")])
      expect(crew.run("roll_call")).to all(eq(6))
    end

    it "does not let the library free what a call is waiting to write" do
      crew.run("@held = make([rank + 1] * 50_000); comm.barrier")
      expect(crew.try("@work = comm.all_reduce(@held, async: true); @held.#{freeing}", on: [0]))
        .to match([have_raised("Error", /collective is using/)])
      crew.start("comm.all_reduce(@held); nil", on: [1, 2])
      expect(crew.run("@work.wait; @held.to_a.uniq.tap { @held.#{freeing} }", on: [0]) + crew.outcomes(of: [1, 2])).to eq([[6], nil, nil])
    end
  end
end
