# frozen_string_literal: true

RSpec.describe C::Autograd do
  TRAINING_MODES.each do |mode|
    context "with #{mode.name}", **mode.metadata, needs: %i[torch torch_hooks] do
      let(:crew) { standing_crew(3).tap { _1.run("require #{File.join(ROOT, "spec/rank/training").inspect}") } }

      { "all_gather" => ":all_gather, [[2, 3]] * 3) { [Torch.cat(_1)] * 3 }",
        "all_gather of unequal parts" => ":all_gather, [[2, 1], [2, 4], [2, 2]], dim: -1) { [Torch.cat(_1, 1)] * 3 }",
        "reduce_scatter" => ":reduce_scatter, [[2, 6, 2]] * 3, dim: 1) { _1.inject(:+).chunk(3, 1) }",
        "all_to_all" => ":all_to_all, [[2, 6]] * 3, dim: 1) { |all| all.map { _1.chunk(3, 1) }.transpose.map { Torch.cat(_1, 1) } }" }
        .each do |name, code|
        it "differentiates #{name} as one process would" do
          expect(crew.run("errors_of_autograd(#{code}")).to all(all(be < 1e-12))
        end
      end

      it "gives a layer that is split among the ranks the gradients of the whole" do
        expect(crew.run(<<~RUBY)).to all(all(be < 1e-12))
          whole, own = Array.new(2) { [seeded(1, 5, 4), seeded(2, 4, 6), seeded(3, 6, 4)].map { _1.requires_grad!(true) } }
          whole[0].mm(whole[1]).tanh.mm(whole[2]).div(3).square.sum.backward
          hidden = C::Autograd.copy(own[0], comm).mm(own[1].chunk(3, 1)[rank]).tanh
          C::Autograd.all_reduce(hidden.mm(own[2].chunk(3)[rank]), comm, op: :avg).square.sum.backward
          errors = whole.zip(own).map { _1.grad - _2.grad }
          [errors[0], errors[1].chunk(3, 1)[rank], errors[2].chunk(3)[rank]].map { _1.abs.max.item }
        RUBY
      end

      it "lets go of the graphs of past steps" do
        expect(crew.run(<<~RUBY)).to all(be < 60)
          run = Run.new(on: comm, norm: true)
          40.times do
            (1..10).inject(run.model.call([rank + 2, 9])) { |loss, _| C::Autograd.copy(loss, comm) }.backward
            GC.start
          end
          C.const_get(:TorchHooks).instance_variable_get(:@steps).size
        RUBY
      end

      it "raises a collective's own error from backward" do
        code = "rank.zero? ? comm.barrier : C::Autograd.copy(seeded(0, 2).requires_grad!(true), comm).sum.backward"
        expect(crew.try(code)).to all(have_raised("MismatchError", /barrier/))
      end

      it "refuses shapes and ops that it cannot take, on every rank", :bad_input do
        expect(crew.try("C::Autograd.reduce_scatter(seeded(0, 4), comm)")).to all(have_raised("ArgumentError", /does not divide/))
        expect(crew.try("C::Autograd.all_reduce(seeded(0, 4), comm, op: :max)")).to all(have_raised("ArgumentError", /:sum or :avg/))
        expect(crew.try("C::Autograd.all_gather(seeded(0, 2, rank + 1), comm)")).to all(have_raised("MismatchError", /all_gather of \[:any, 1\]/))
        expect(crew.try("C::Autograd.all_reduce(seeded(0, *[2, 3].rotate(rank)), comm)")).to all(have_raised("MismatchError", /of \[3, 2\]/))
      end
    end

    context "with plain collectives and #{mode.name}", **mode.metadata, needs: :torch do
      let(:crew) { standing_crew(3).tap { _1.run("require #{File.join(ROOT, "spec/rank/training").inspect}") } }

      ["comm.all_reduce(y)", "comm.all_reduce(y, async: true).value", "comm.all_reduce(y, into: seeded(0, 3))", "comm.all_reduce(y[0..1]).then { y }",
       "comm.group { comm.all_reduce(y) }", "comm.all_gather(y).last", "comm.all_gather(y, into: seeded(0, 9))", "comm.reduce_scatter(y)",
       "comm.all_to_all(y.chunk(3)).first", "comm.exchange(y, to: (rank + 1) % 3, into: seeded(0, 3), from: (rank - 1) % 3)"].each do |call|
        it "is named by a backward through #{call}" do
          code = "x = seeded(0, 3).requires_grad!(true); y = x * 2; (#{call} * x[0]).sum.backward"
          expect(crew.try(code)).to all(have_raised("Error", /Ignis::Collective::Autograd/))
        end
      end

      it "lets a loss be reduced for a log, and a parameter be overwritten" do
        expect(crew.run(<<~RUBY)).to all(eq([[36.0, 36.0], [12.0]]))
          x = Torch.ones(1).to(place).requires_grad!(true)
          comm.all_reduce(x)
          loss = (x * 4).sum
          logged = [comm.all_reduce(loss.clone).item, 2.times { loss.backward(retain_graph: true) }.then { comm.all_reduce(loss).item }]
          (comm.all_reduce(x.view([1])).then { x } * 4).sum.backward
          [logged, listed(x.grad)]
        RUBY
      end
    end
  end
end
