# frozen_string_literal: true

RSpec.describe "Training beside one process on the whole batch" do
  TRAINING_MODES.each do |mode|
    context "with #{mode.name}", **mode.metadata, needs: %i[torch torch_hooks] do
      let(:crew) { standing_crew(3).tap { _1.run("require #{File.join(ROOT, "spec/rank/training").inspect}") } }

      def be_exact = all(all(be < 1e-9))

      [false, true].product([false, true]).each do |sharded, overlap|
        options = "sharded: #{sharded}, overlap: #{overlap}"

        it "weights, clips and steps alike with #{options}" do
          expect(crew.run("errors_of(#{options})")).to be_exact
        end

        it "normalizes over all ranks' rows with #{options}" do
          expect(crew.run("errors_of(:SGD, norm: true, #{options})")).to be_exact
        end

        it "lets ranks run out of batches with #{options}" do
          expect(crew.run("errors_of_join([0, 5, 2], #{options}) + errors_of_join([4, 1, 3], norm: true, #{options})")).to be_exact
        end

        it "takes in a second backward and a change of the gradients with #{options}" do
          expect(crew.run("errors_of(:SGD, #{options}) { _1.model.call([3, 4]).backward }")).to be_exact
          expect(crew.run("errors_of(:SGD, #{options}) { |run| run.model.parameters.each { _1.grad&.data&.mul!(0.25) } }")).to be_exact
        end

        it "takes a sync after each backward with #{options}" do
          expect(crew.run("errors_of(:SGD, #{options}) { |run| [run.parallel&.sync_gradients, run.model.call([3, 4]).backward] }")).to be_exact
        end

        it "leaves the gradients the program's own tensors with #{options}" do
          expect(crew.run(<<~RUBY)).to all(eq([[-10.0], [-10.0], [-10.0], [0.0, 1.0, 2.0, 3.0]]))
            model = Bag.new.add(size: 1000, a: :float32, b: :float32, c: :float32)
            parallel = C::DataParallel.new(model, comm, overlap: #{overlap})
            optimizer = Torch::Optim::SGD.new(model.parameters, lr: 1).then { |plain| #{sharded} ? C::ShardedOptimizer.new(parallel) { plain } : plain }
            model.a.grad = (supplied = Torch.zeros(3000, device: model.a.device)).narrow(0, 7, 1000)
            early = nil
            replaced = Array.new(4) do |step|
              model.c.grad = fresh = Torch.zeros_like(model.c.detach)
              model.parameters.sum { (_1 * (rank + step)).sum }.backward
              early ||= model.b.grad.view([-1])
              [parallel.sync_gradients, optimizer.step, supplied.zero!, early.zero!]
              fresh.fill!(step)
            end
            [*state(model).values, replaced.flat_map { listed(_1) }].map(&:uniq)
          RUBY
        end

        it "counts a rank without rows for nothing with #{options}" do
          expect(crew.run(<<~RUBY)).to all(be < 1e-9)
            runs = [Run.new(on: comm, #{options}), Run.new]
            [[4, 5, 6], [7, 8], [9], [1, 2, 3]].each { |rows| runs[0].step(share(rows)) && runs[1].step(rows) }
            runs[0].distance(runs[1])
          RUBY
        end

        it "compresses to bfloat16 with #{options}" do
          expect(crew.run(<<~RUBY)).to all(eq([[-3.0] * 200]))
            model = Bag.new.add(size: 200, a: :float32)
            parallel = C::DataParallel.new(model, comm, overlap: #{overlap}, compress: :bfloat16)
            optimizer = Torch::Optim::SGD.new(model.parameters, lr: 1).then { |plain| #{sharded} ? C::ShardedOptimizer.new(parallel) { plain } : plain }
            3.times { [optimizer.zero_grad, (model.a * 1.001).sum.backward, parallel.sync_gradients, optimizer.step] }
            state(model).values
          RUBY
        end
      end

      # Torch.rb's Adamax and Rprop make tensors on the host, so even alone they fail on a GPU.
      (%i[Adadelta Adagrad Adam ASGD RMSprop SGD] + (mode.gpus.zero? ? %i[Adamax Rprop] : [])).each do |name|
        it "shards #{name}" do
          expect(crew.run("errors_of(:#{name}, steps: 3, sharded: true)")).to be_exact
        end
      end

      it "gives each rank its share of the optimizer's state" do
        bytes, whole = crew.run(<<~RUBY).transpose
          run = Run.new(on: comm, sharded: true).tap { _1.step([1]) }
          [run.optimizer.state_bytes, 16 * run.model.parameters.sum(&:numel)]
        RUBY
        expect(bytes).to all(be_within(0.01 * whole.first).of(whole.first / 3))
      end

      it "averages during backward, but not within no_sync" do
        expect(crew.run(<<~RUBY)).to all(match([0, be > 1, 0, be < 1e-12]))
          run, alone = Run.new(on: comm, overlap: true), Perceptron.new
          2.times { run.model.call([5]).backward.then { run.parallel.sync_gradients } }
          run.model.zero_grad
          comm.reset_stats
          counts = [run.parallel.no_sync { run.model.call([rank + 2]).backward.then { run.started } }, run.model.call([rank + 5]).backward.then { run.started }]
          run.parallel.sync_gradients
          (alone.call([*2..7]) * 2).backward
          [*counts, comm.stats[:by_call].dig(:all_reduce, :calls) || 0, gradients(run.model).compact.flatten.zip(gradients(alone).compact.flatten).map { (_1 - _2).abs }.max]
        RUBY
      end

      it "averages during backward when sharded too" do
        code = "run, started = Run.new(on: comm, overlap: true, sharded: true), []; 3.times { run.step([5]) { started << run.started } }; started"
        expect(crew.run(code)).to all(match([0, be > 1, be > 1]))
      end

      it "keeps a large float16 gradient finite in an overlap while the weight grows" do
        expect(crew.run(<<~RUBY)).to all(eq([[20_000.0]] * 2))
          model = Bag.new(a: :float16)
          parallel = C::DataParallel.new(model, comm, overlap: true)
          [2, 8].map { [model.zero_grad, parallel.weight = _1, (model.a.float * 20_000).sum.backward, parallel.sync_gradients] && listed(model.a.grad).uniq }
        RUBY
      end

      it "shows the mean of an overlap in views of a gradient that were made earlier" do
        expect(crew.run(<<~RUBY)).to all(eq([[[2.0]] * 2, [[3.0]] * 2, [[4.0]] * 2]))
          model = Bag.new.add(size: 1000, a: :float32)
          parallel = C::DataParallel.new(model, comm, overlap: true)
          step = ->(factor) { [model.zero_grad, (model.a * (rank + factor)).sum.backward, parallel.sync_gradients] }
          model.a.sum.backward
          view, buffer = model.a.grad.narrow(0, 5, 9), C::Buffer.wrap(model.a.grad)
          (1..3).map { |factor| step.call(factor) && [listed(view).uniq, buffer.to_a.uniq] }
        RUBY
      end

      it "averages again after a write through a gradient's data that was kept, and after a new gradient" do
        expect(crew.run(<<~RUBY)).to all(eq([[0.5], [5.0]]))
          model = Bag.new.add(size: 1000, a: :float32)
          parallel = C::DataParallel.new(model, comm, overlap: true)
          step = ->(change) { [model.zero_grad, (model.a * rank).sum.backward, comm.barrier, sleep(0.05), change.call, parallel.sync_gradients] }
          step.call(-> {})
          kept = model.a.grad.data
          changes = [-> { kept.mul!(0.5) }, -> { model.a.grad = Torch.ones_like(model.a.detach) * (rank + 4) }]
          changes.map { |change| step.call(change) && listed(model.a.grad).uniq }
        RUBY
      end

      it "overlaps where the ranks' graphs differ, and where one has no backward" do
        expect(crew.run(<<~RUBY)).to all(eq([[2.0, 1.0, 0.0], [0.0, 2.0, 1.0], [1.0, 0.0, 2.0], [2.0, 1.0, 0.0]]))
          model = Bag.new.add(size: 300_000, a: :float32, b: :float32, c: :float32)
          parallel = C::DataParallel.new(model.give(a: 0, b: 0, c: 0), comm, overlap: true)
          Array.new(4) do |step|
            model.zero_grad
            model.parameters.rotate(step).first(rank).sum { (_1 * 3).sum }.backward if rank.positive?
            parallel.sync_gradients && gradients(model).map { _1.uniq.sum }
          end
        RUBY
      end

      { "a step without a sync" => ["@run.model.call([2]).backward; @run.optimizer.step", "Error", /Call sync_gradients/],
        "another optimizer" => ["@run.step([2]) && @run.parallel.sync_gradients && optimizer_of(:SGD, @run.model.parameters).step", "Error", /own/],
        "a backward after the sync" => ["@run.sync([2]); @run.model.call([1]).backward; @run.optimizer.step", "Error", /been written/],
        "a write after the sync" => ["@run.step([1]); kept = @run.model.parameters.last.grad; @run.sync([2]); kept.div!(8); @run.optimizer.step",
                                     "Error", /been written/],
        "a sync that would undo clipping" => ["@run.sync([2]).clip_grad_norm(1); @run.sync([2])", "Error", /Sync once/],
        "a sync that would undo weights" => ["@run.sync([2]); @run.parallel.weight = rank; @run.sync([2])", "Error", /Sync once/],
        "a group that is added" => ["@run.optimizer.param_groups << @run.optimizer.param_groups[0]; @run.step([2])", "Error", /have been added/],
        "two parameters in one memory" => ["@run.model.register_parameter('twin', Torch::NN::Parameter.new(@run.model.parameters.last.data)); " \
                                           "C::ShardedOptimizer.new(@run.parallel) { optimizer_of(:SGD, _1) }", "ArgumentError", /share memory/],
        "a scheduler for an optimizer" => ["@run.parallel.join(optimizer: @run.scheduler) { nil }", "ArgumentError", /Expected a Torch::Optim/],
        "unequal rates" => ["@run.optimizer.param_groups[1][:lr] = rank; @run.step([2])", "MismatchError", /settings are .* on rank 1/],
        "an unknown class" => ["C::ShardedOptimizer.new(@run.parallel) { Class.new(Torch::Optim::SGD).new(_1, lr: 1) }", "ArgumentError", /element/],
        "one that was replaced" => ["C::ShardedOptimizer.new(@run.parallel) { optimizer_of(:SGD, _1) } && @run.step([2])", "Error", /has taken over/],
        "a converted model" => ["@run.model.float; @run.parallel.sync_gradients", "Error", /Make a new one/],
        "a negative weight" => ["@run.parallel.weight = -1", "ArgumentError", /weight must be/] }.each do |name, (code, *error)|
        it "refuses #{name} when sharded", :bad_input do
          expect(crew.try("@run = Run.new(on: comm, sharded: true); #{code}")).to all(have_raised(*error))
        end
      end

      it "leaves no gradient behind in a join, and takes one optimizer of two models" do
        expect(crew.run(<<~RUBY)).to all(eq([[-5.5] * 2] * 2))
          models = Array.new(2) { Bag.new(a: :float32) }
          parallels = models.map { C::DataParallel.new(_1, comm) }
          optimizer = Torch::Optim::SGD.new(models.map(&:a), lr: 1, momentum: 1)
          step = -> { [models.sum { _1.a.sum * 0.55 }.backward, parallels.each(&:sync_gradients), optimizer.step, optimizer.zero_grad] }
          2.times { parallels.first.join { rank.times { step.call } } }
          models.map { listed(_1.a).map { |value| value.round(4) } }
        RUBY
      end

      it "has SyncBatchNorm use its own model's weight, which must not change after backward" do
        expect(crew.run(<<~RUBY)).to all(be < 1e-9)
          runs, other = [Run.new(:SGD, on: comm, norm: true), Run.new(:SGD, norm: true)], Run.new(on: comm, norm: true)
          runs[0].model.define_singleton_method(:call) { |rows| super(rows).tap { other.parallel.weight = 9 * main_comm.rank } }
          runs[0].step(share(rows_of(0))) && runs[1].step(rows_of(0)) && runs[0].distance(runs[1])
        RUBY
        expect(crew.try("Run.new(on: comm, norm: true).step([2, 3]) { _1.parallel.weight = 7 }")).to all(have_raised("Error", /Set it before/))
      end

      it "lets go of the communicator of an overlap that has been dropped" do
        expect(crew.run(<<~RUBY)).to all(be < 4)
          8.times { C::DataParallel.new(Bag.new(a: :float32).give(a: 1), comm, overlap: true).sync_gradients && GC.start }
          comm.instance_variable_get(:@companions).values.size
        RUBY
      end

      it "names join when a rank makes another call within it" do
        outcomes = crew.try("run = Run.new(on: comm); run.parallel.join { comm.all_reduce_value(1) if rank.zero? }")
        expect(outcomes).to all(have_raised("MismatchError", /join/))
      end

      it "goes on overlapping after a shrink, and says that shards are lost", :kills do
        crew = crew_of(3).tap { _1.run("require #{File.join(ROOT, "spec/rank/training").inspect}") }
        crew.run("@runs = [Run.new(on: comm, overlap: true), Run.new, Run.new(on: comm, sharded: true)].each { _1.step([2]) }; nil")
        crew.signal("KILL", 1)
        expect(crew.try("@runs[0].step([2])", on: [0, 2])).to all(have_raised("PeerLostError", //))
        after = "@comm = comm.shrink; 3.times { @runs[0].step(share(rows_of(_1))) && @runs[1].step(rows_of(_1)) }; @runs[0].distance(@runs[1])"
        expect(crew.run(after, on: [0, 2])).to all(be < 1e-9)
        expect(crew.try("@runs[2].step([2])", on: [0, 2])).to all(have_raised("CommunicatorError", /Checkpoint/))
      end
    end
  end

  it "names the second gem where it is missing", needs: :torch do
    expect(script_output(<<~RUBY).lines).to all(include("needs the gem ignis-collective-torch")).and(have_attributes(size: 3))
      require "torch"; require "ignis-collective"
      Kernel.prepend(Module.new { def require(name) = name == "ignis-collective-torch" ? raise(LoadError) : super })
      comm, model = Ignis::Collective::Communicator.open(host_ranks: 1), Torch::NN::Linear.new(1, 1)
      [-> { Ignis::Collective::DataParallel.new(model, comm, overlap: true) }, -> { Ignis::Collective::Autograd.copy(model.weight, comm) },
       -> { Ignis::Collective::SyncBatchNorm.convert(model, comm) }].each { |use| use.call rescue puts $!.message }
    RUBY
  end
end
