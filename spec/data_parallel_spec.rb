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

      it "gives every rank the root's buffers in each step, unless told not to" do
        { "root: 1" => ->(own) { [own[1]] * 3 }, "sync_buffers: false" => :itself.to_proc }.each do |option, expected|
          before, after = crew.run(<<~RUBY).transpose
            parallel = C::DataParallel.new(model = Stack.new(seed: 0), comm, #{option})
            Array.new(2) { model.call(batch(rank..rank + 3)); [state(model), parallel.sync_gradients && state(model)] }.last
          RUBY
          expect([before.uniq.size, after]).to eq([3, expected.call(before)])
        end
      end

      it "keeps buffers equal that are assigned, changed by one rank, or registered later" do
        expect(crew.run(<<~RUBY)).to all(eq([1, [1.0, 2.0, 3.0], [true, false]]))
          parallel = C::DataParallel.new(model = Scaled.new, comm).sync_gradients
          (rank + 1).times { model.call(batch(0..0)) }
          model.factor.mul!(2) if rank == 2
          model.register_buffer("late", late = Torch.tensor([rank.zero?, rank == 1]).to(place))
          parallel.sync_gradients && [model.calls.item, model.factor.to_a, late.to_a]
        RUBY
        expect(crew.try("C::DataParallel.new(Scaled.new, comm).tap { _1.model.factor.resize!(rank + 1) }.sync_gradients"))
          .to all(have_raised("MismatchError", /sync_buffers: false:\n  factor is float32\[1\] on rank 0/))
      end

      it "lets a graph outlive a step, unless a buffer or a gradient that it needs is overwritten" do
        twice = "parallel = C::DataParallel.new(model, comm); loss = model.call(batch(rank..rank + 3)).sum; loss.backward(retain_graph: true)"
        crew.run("[Torch::NN::BatchNorm1d.new(3).to(place), Scaled.new].each { |model| #{twice}; parallel.sync_gradients; loss.backward }; nil")
        stale = have_raised(/Error/, /modified by an inplace operation/)
        expect(crew.try("model = Scaled.new; #{twice}; model.factor.data.add!(rank / 2); parallel.sync_gradients; loss.backward"))
          .to match([nil, nil, stale])
        expect(crew.try("model = Scaled.new; #{twice}; loss = model.weight.mul(model.weight.grad).sum; parallel.sync_gradients; loss.backward"))
          .to all(stale)
      end

      it "averages gradients that require gradients themselves" do
        expect(crew.run(<<~RUBY)).to all(eq([[1.0] * 2, [2.0] * 2]))
          parallel = C::DataParallel.new(model = Bag.new(a: :float32, b: :float32).give(a: rank, b: rank), comm)
          model.b.grad = model.a.grad.requires_grad!(true) * 2
          parallel.sync_gradients && gradients(model)
        RUBY
      end

      it "finishes one thread's step before it starts another's" do
        expect(crew.run(<<~RUBY)).to all(eq([[[1.0] * 2], [[100.0] * 2]]))
          pair = [1, 100].map { C::DataParallel.new(Bag.new(a: :float32).give(a: _1), comm) }
          other = nil
          comm.define_singleton_method(:all_reduce_many) do |*lists, **options|
            other = Thread.new { pair.last.sync_gradients } if rank.zero? && Thread.current == Thread.main
            Thread.pass until other.nil? || other == Thread.current || other.stop?
            super(*lists, **options)
          end
          pair.first.sync_gradients && (other&.join || pair.last.sync_gradients)
          pair.map { gradients(_1.model) }
        RUBY
      end

      it "raises if two models of one shape come in another order, and mixes nothing" do
        crew.run("@pair = [1, 100].map { C::DataParallel.new(Bag.new(a: :float32).give(a: _1), comm) }; nil")
        %w[sync_gradients sync_buffers sync_parameters].each do |call|
          expect(crew.try("@pair.rotate(rank).each(&:#{call})")).to all(have_raised("MismatchError", /#{call} of model \d, but/))
        end
        expect(crew.run("@pair.map { gradients(_1.sync_gradients.model) }")).to all(eq([[[1.0] * 2], [[100.0] * 2]]))
      end

      it "raises within 100 steps if one rank's parameters change, until they are made equal" do
        message = /drifted apart.*sync_parameters.*hand_over if a rank has rejoined.*:\n  b differs from rank 0's on rank 2\z/
        ["b[70_000].add!(0.01)", "b.copy!(b.flip([0]))", "b.mul!(1.0001)", "b[0].fill!(Float::NAN)"].each do |change|
          expect(crew.run(<<~RUBY)).to all(match([[100, message], [1, message], nil]))
            model = Bag.new(a: :float32).add(size: 80_000, b: :float32).give(a: rank)
            b = model.b.data.copy!(Torch.randn(80_000))
            parallel = C::DataParallel.new(model, comm).sync_gradients
            #{change} if rank == 2
            [steps_until_mismatch(parallel), steps_until_mismatch(parallel), steps_until_mismatch(parallel.sync_parameters, 1)]
          RUBY
        end
      end

      it "checks in the first step and after a parameter is replaced, unless told not to" do
        expect(crew.run(<<~RUBY)).to all(match([[1, /a differs/], [1, /a differs/], nil]))
          loaded, replaced, unchecked = [true, true, false].map { C::DataParallel.new(Bag.new(a: :float32), comm, check: _1) }
          replaced.sync_gradients.model.then { _1.add(a: :float32) if rank == 1 }
          [loaded, replaced, unchecked].map { |parallel| parallel.model.a.data.add!(rank % 2) && steps_until_mismatch(parallel, 2) }
        RUBY
      end

      it "removes differences that are only rounding" do
        before, after = crew.run(<<~RUBY).transpose
          model = Bag.new(a: :float32, b: :float64, c: :complex64, d: :bfloat16)
          model.parameters.each { _1.data.fill!(1) }
          parallel = C::DataParallel.new(model, comm)
          { a: 2.0**-23, b: 2.0**-52, c: 2.0**-23, d: 2.0**-7 }.each { |name, ulp| model.public_send(name).data.add!(rank * ulp) }
          [state(model), parallel.sync_gradients && state(model)]
        RUBY
        expect([before.uniq.size, after.uniq]).to eq([3, [before.first]])
      end

      it "follows its communicator through a shrink, and checks at once" do
        crew.run("@parallel = C::DataParallel.new(Scaled.new, comm, root: 2).sync_gradients; comm.barrier")
        crew.run("comm.abort!", on: [0])
        expect(crew.run(<<~RUBY, on: [1, 2])).to all(match([[1, /weight differs/], [[1.5] * 3]]))
          @comm = comm.shrink
          @parallel.model.weight.tap { _1.grad = Torch.ones_like(_1) * rank }.data.add!(rank)
          [steps_until_mismatch(@parallel), gradients(@parallel.sync_parameters.sync_gradients.model)]
        RUBY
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

  [nil, :bfloat16].each do |compress|
    it "never pairs an interrupted step with a later one, with compress: #{compress.inspect}", needs: :torch do
      means = crew_of(2).run(<<~RUBY).flatten(1)
        require #{File.join(__dir__, "rank/models").inspect}
        parallel = C::DataParallel.new(model = Bag.new(a: :float32), comm, compress: #{compress.inspect})
        steps = { prepare: -> { model.give(a: _1) }, result: proc { gradients(model).flatten.first } }
        # The lock is let go of in the instant of return.
        steps_with_every_interruption(except: %i[owned? unlock], **steps) { parallel.sync_gradients }
      RUBY
      expect(means).to all(match([1, eq(10).or(be_nil), eq(100).or(be_nil)])).and include([1, 10, 100], [1, nil, nil])
    end
  end

  it "keeps the buffers of one process's ranks equal, also after it has lost one", needs: :torch do
    healer = C::CommunicatorHealer.new(comm = communicator(3))
    parallel = described_class.new(models = Array.new(3) { Torch::NN::BatchNorm1d.new(1, momentum: 1.0) }, comm)
    means = [[], [0]].map do |failed|
      healer.heal!(failed)
      models.each.with_index(1) { |model, mean| model.call(Torch.ones(2, 1) * mean).sum.backward }
      parallel.sync_gradients && models.map { _1.running_mean.item }
    end
    expect(means).to eq([[1, 1, 1], [1, 2, 2]])
  end

  it "names a model that is on another device than its rank", :bad_input, gpus: 1, needs: :torch do
    C::Communicator.open(gpu_ids: [0]) do |comm|
      expect { described_class.new(Torch::NN::Linear.new(1, 1), comm) }.to raise_error(ArgumentError, /bias is on cpu.*model.to\("cuda:0"\)/)
    end
  end
end
