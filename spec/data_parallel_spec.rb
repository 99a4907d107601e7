# frozen_string_literal: true

RSpec.describe C::DataParallel do
  it "refuses what is no Torch model", :bad_input do
    expect { described_class.new(Object.new, communicator(1)) }.to raise_error(ArgumentError, /Expected a Torch::NN::Module, got Object/)
    expect { described_class.new(Object.new, :comm) }.to raise_error(ArgumentError, /Expected a Communicator/)
  end

  it "tells from a fingerprint whether modules hold other objects of two classes, and ignores the rest" do
    owner = Object.new
    held = [0..1, 0..2, /a/, +"text", 7]
    steps = [[:@a, held[0]], [:@a, held[1]], [:@b, held[2]], [:@parameters, { x: held[3] }], [:@other, { x: held[0] }], [:@count, held[4]]]
    prints = steps.map { |name, value| owner.instance_variable_set(name, value) && C.const_get(:Native).fingerprint([owner], Range, Regexp) }
    expect(prints.map { prints.index(_1) }).to eq([0, 1, 2, 3, 3, 3])
  end

  Helpers::MODES.values_at(0, 1, 2, 5).each do |mode|
    context "with #{mode.name}", **mode.metadata, needs: :torch do
      let(:crew) { standing_crew(3).tap { _1.run("require #{File.join(__dir__, "rank/models").inspect}") } }

      it "broadcasts parameters and nested buffers, also tied, strided and expanded ones" do
        before, after = crew.run("model = Stack.new(seed: rank); [state(model), C::DataParallel.new(model, comm, root: 1) && state(model)]").transpose
        expect(before.uniq.size).to eq(3)
        expect(after).to all(eq(before[1]).and(include("body.1.running_mean", "body.1.num_batches_tracked")))
      end

      it "gives the gradients of the whole batch, in one all-reduce" do
        expect(crew.run(<<~RUBY)).to all(match([be < 1e-6, 1, anything])).and(satisfy { |found| found.map(&:last).uniq.one? })
          model, whole = Stack.new(seed: rank).eval, Stack.new(seed: 0).eval
          parallel = C::DataParallel.new(model, comm)
          whole.call(batch(0...12)).backward
          model.call(batch((4 * rank)...(4 * rank) + 4)).backward
          comm.reset_stats
          parallel.sync_gradients
          [gradients(model).flatten.zip(gradients(whole).flatten).map { (_1 - _2).abs }.max, comm.stats[:by_call][:all_reduce][:calls], gradients(model)]
        RUBY
      end

      it "averages mixed dtypes, counts nil as zero, and leaves nil what is nil everywhere" do
        expect(crew.run(<<~RUBY)).to all(eq([[1.0] * 2, [2.0] * 2, nil, [1.0] * 2, [Complex(1, 0)] * 2, [2.0] * 2]))
          model = Bag.new(a: :float32, b: :float64, c: :float32, d: :bfloat16, e: :complex64, f: :float16)
          parallel = C::DataParallel.new(model, comm)
          model.give(a: rank, b: (6 if rank == 2), d: rank, e: rank, f: (3 unless rank.zero?))
          parallel.sync_gradients && gradients(model)
        RUBY
      end

      it "averages gradients that share memory, and those of parameters that were replaced or added" do
        expect(crew.run(<<~RUBY)).to all(eq([[[1.0] * 2] * 2, [[2.0] * 2, nil, [3.0] * 2]]))
          model = Bag.new(a: :float32, b: :float32)
          parallel = C::DataParallel.new(model, comm)
          model.give(a: rank).then { model.b.grad = model.a.grad.view([2]) }
          first = parallel.sync_gradients && gradients(model)
          model.add(a: :float64, b: :float32, c: :float32).give(a: 2 * rank, c: 3 * rank)
          [first, parallel.sync_gradients && gradients(model)]
        RUBY
      end

      it "notices modules and parameters that are registered later" do
        expect(crew.run(<<~RUBY)).to all(eq([[[1.0] * 2], [[1.0] * 2] * 2]))
          parallel = C::DataParallel.new(model = Torch::NN::ModuleList.new([]), comm)
          model.append(Bag.new(a: :float32).give(a: rank))
          first = parallel.sync_gradients && gradients(model)
          model[0].register_parameter("b", Bag.new(b: :float32).give(b: rank).b)
          [first, parallel.sync_gradients && gradients(model)]
        RUBY
      end

      it "averages gradients that overlap in part, or have another dtype or device than their parameters" do
        expect(crew.run(<<~RUBY)).to all(eq([[[1.0, 2.0], [2.0, 3.0], [1.0] * 2, [2.0] * 2, [3.0] * 2]] * 3))
          model = Bag.new(a: :float32, b: :float32, c: :float32, d: :float32, e: :float32)
          parallel = C::DataParallel.new(model, comm)
          [nil, :bfloat16, nil].map do |compress|
            Torch.tensor([1.0, 2.0, 3.0]).mul(rank).to(place).then { model.a.grad, model.b.grad = _1[0..1], _1[1..2] }
            model.c.grad, model.d.grad, model.e.grad = { float64: place, float16: place, float32: "cpu" }.map.with_index(1) do |(dtype, device), factor|
              Torch.ones(2).mul(rank * factor).to(device, dtype:)
            end
            parallel.sync_gradients(compress:) && gradients(model)
          end
        RUBY
        expect(crew.try("C::DataParallel.new(Bag.new(a: :float32), comm).tap { _1.model.a.grad = Torch.ones(rank == 2 ? 1 : 2) }.sync_gradients"))
          .to match([*[have_raised("MismatchError")] * 2, have_raised("ArgumentError", /a has the shape \[2\], but its gradient has \[1\]/)])
      end

      it "sends half the bytes with compress:, and gives what Torch's own rounding does" do
        expect(crew.run(<<~RUBY)).to all(eq([true, [1.0] * 2, (2 * ((0...130).sum + 300_001)) + 16]))
          model = Bag.new(exact: :float64)
          sizes = [*0...130, 300_001].each_with_index { |size, index| model.add(size:, "p\#{index}": :float32) }
          parallel = C::DataParallel.new(model.give(exact: rank), comm, compress: :bfloat16)
          given = Array.new(3) { |seed| Torch.manual_seed(seed).then { sizes.map { Torch.randn([_1]) } } }
          tensors = given[rank].map.with_index { |numbers, index| model.public_send("p\#{index}").grad = numbers.to(place, copy: true) }
          comm.reset_stats
          parallel.sync_gradients
          means = given.transpose.map { |all| all.map { _1.to(dtype: :bfloat16).float }.inject(:+).div(3).to(dtype: :bfloat16).float }
          [tensors.zip(means).all? { Torch.equal(_1.cpu, _2) }, model.exact.grad.to_a, comm.stats[:by_call][:all_reduce][:bytes]]
        RUBY
      end

      it "says in every process which tensors differ" do
        message = /a is float32\[2\] on ranks 0, 2; float64\[2\] on rank 1\n  b is missing on ranks 0, 1; float32\[2\] on rank 2\z/
        code = "C::DataParallel.new(Bag.new(same: :float32, a: rank == 1 ? :float64 : :float32, **(rank == 2 ? { b: :float32 } : {})), comm)"
        expect(crew.try(code)).to all(have_raised("MismatchError", message))
        expect(crew.try("C::DataParallel.new(Bag.new(a: :float32), comm).tap { _1.model.add(z: :float32) if rank == 1 }.sync_gradients"))
          .to all(have_raised("MismatchError", /z is missing on ranks 0, 2/))
        expect(crew.run("roll_call")).to all(eq(6))
      end

      it "tells the others of what one process gets wrong" do
        others = [have_raised("MismatchError", /rank 2 refused/)] * 2
        expect(crew.try("C::DataParallel.new(rank == 2 ? nil : Bag.new, comm)")).to match([*others, have_raised("ArgumentError")])
        crew.run("@parallel = C::DataParallel.new(Torch::NN::Embedding.new(4, 2, sparse: rank == 2).to(place), comm); nil")
        expect(crew.try("@parallel.sync_gradients(compress: (:half if rank == 2))")).to match([*others, have_raised("ArgumentError", /compress/)])
        expect(crew.try("@parallel.model.call(Torch.tensor([1]).to(place)).sum.backward; @parallel.sync_gradients"))
          .to match([*others, have_raised("ArgumentError", /weight is sparse/)])
        expect(crew.run("roll_call")).to all(eq(6))
      end

      it "brings buffers together again when asked" do
        found = crew.run("model = Stack.new(seed: 0); parallel = C::DataParallel.new(model, comm); model.call(batch(rank..rank + 3))
                          [state(model), parallel.sync_buffers && state(model)]").transpose
        expect([found.first.uniq.size, found.last.uniq]).to eq([3, [found.first.first]])
      end

      it "takes a model for each local rank" do
        expect(crew.run(<<~RUBY)).to all(eq([[[[2.5] * 2]] * 2] * 2))
          @comm = open_communicator(2)
          parallel = C::DataParallel.new(models = Array.new(2) { Bag.new(a: :float32) }, comm)
          [nil, :bfloat16].map do |compress|
            models.zip(comm.local_ranks) { |model, own| model.give(a: own) }
            parallel.sync_gradients(compress:) && models.map { gradients(_1) }
          end
        RUBY
      end
    end
  end

  it "names a model that is on another device than its rank", :bad_input, gpus: 1, needs: :torch do
    C::Communicator.open(gpu_ids: [0]) do |comm|
      expect { described_class.new(Torch::NN::Linear.new(1, 1), comm) }.to raise_error(ArgumentError, /bias is on cpu.*model.to\("cuda:0"\)/)
    end
  end
end
