# frozen_string_literal: true

RSpec.describe "Training in a job that grows, beside one process on the whole batch" do
  let(:setup) { "require #{File.join(ROOT, "spec/rank/growing").inspect}" }
  let(:crew) { crew_of(2).tap { _1.run(setup) } }
  let(:members) { [0, 1] }

  def be_exact = all(be < 1e-9)

  # The members take three steps, which leaves the scheduler between two rates.
  def begin_job(arguments) = expect(crew.run("@job = Job.new(#{arguments}); @job.hand_over; comm.waiting; @job.train(3)")).to(be_exact)

  def spare = crew.add.tap { crew.run(setup, on: [_1]) }

  # Admits a process that runs +code+ while the members run +theirs+. Returns it, and the outcomes of all.
  def admit(code, theirs = "@job.hand_over", on: members, newcomer: spare)
    crew.start("join_job; #{code}", on: [newcomer])
    crew.start("grow_by(timeout: 30); #{theirs}", on:)
    [newcomer, crew.outcomes(of: [*on, newcomer])]
  end

  def admit_to_job(arguments, **options) = admit("@job = Job.new(#{arguments}); @job.hand_over", **options)
  def lose(victims, living) = victims.each { crew.signal("KILL", _1) } && crew.run("@comm = comm.shrink; nil", on: living)

  TRAINING_MODES.each do |mode|
    context "with #{mode.name}", **mode.metadata, needs: %i[torch torch_hooks] do
      [false, true].product([false, true]).each do |sharded, overlap|
        options = "sharded: #{sharded}, overlap: #{overlap}"

        it "hands two models to one newcomer after another with #{options}" do
          arguments = "{ norm: true, name: :SGD }, {}, #{options}"
          begin_job(arguments)
          expect(admit_to_job(arguments).last).to all(eq(3))
          expect(crew.run("@job.train(2)")).to be_exact
          expect(admit_to_job(arguments, on: [0, 1, 2]).last).to all(eq(5))
          expect(crew.run("[@job.train(1), @job.hand_over && @job.train(2), *errors_of(steps: 1, #{options})].max")).to be_exact
          expect(crew.run("@job.run.step([5]) { @started = #{overlap} && _1.started }; @started")).to all(overlap ? be > 1 : be(false))
        end
      end

      [false, true].each do |overlap|
        it "goes on from a newcomer alone with overlap: #{overlap}", :kills do
          begin_job("overlap: #{overlap}")
          admit_to_job("overlap: #{overlap}")
          lose(members, []) && crew.run("@comm = comm.shrink(quorum: false); comm.waiting", on: [2])
          # Only even steps give the rare parameter a gradient, but AdamW must move it in this one too.
          expect(crew.run("@job.train(1)", on: [2])).to be_exact
          expect(admit_to_job("overlap: #{overlap}", on: [2]).last).to all(eq(4))
          expect(crew.run("@job.train(3)", on: [2, 3])).to be_exact
        end

        it "keeps the shards whole when a newcomer dies before its first step with overlap: #{overlap}", :kills do
          begin_job(options = "sharded: true, overlap: #{overlap}")
          ["die_at(1, %i[group])", "nil"].each do |death|
            crew.start("join_job; #{death}; @job = Job.new(#{options}); @job.hand_over; Process.kill(:KILL, Process.pid)", on: [spare])
            expect(crew.try("grow_by(timeout: 30); @job.hand_over; @job.train(1)", on: members)).to all(have_raised("PeerLostError"))
            expect(crew.run("@comm = comm.shrink; @job.train(1)", on: members)).to be_exact
          end
          newcomer, = admit_to_job(options)
          expect(crew.run("@job.train(2)", on: [*members, newcomer])).to be_exact
        end
      end

      it "reshards twice without a step between, into equal shares" do
        begin_job("sharded: true")
        before = crew.run("@job.run.optimizer.state_bytes").sum
        [members, [0, 1, 2]].each { admit_to_job("sharded: true", on: _1) }
        expect(crew.run("@job.run.optimizer.state_bytes")).to all(be_within(before / 400).of(before / 4))
        expect(crew.run("@job.train(2)")).to be_exact
      end

      it "says that a shard is lost when a newcomer takes the place of a member, and goes on as that advises", :kills do
        begin_job("sharded: true")
        Dir.mktmpdir do |folder|
          crew.run("@job.run.save(#{folder.inspect})")
          lose([1], []) && crew.run("@comm = comm.shrink(quorum: false); comm.waiting", on: [0])
          expect(admit_to_job("sharded: true", on: [0]).last).to all(have_raised("CommunicatorError", /no longer whole.*DataParallel.*Checkpoint/))
          anew = "@job = Job.new(sharded: true); @job.run.load(#{folder.inspect}); @job.instance_variable_set(:@steps, 3)"
          expect(crew.run("#{anew}; @job.train(2)", on: [0, 2])).to be_exact
        end
      end

      it "lets the fastest rank shrink as soon as it has resharded" do
        begin_job("sharded: true")
        crew.run("comm.class.prepend(Module.new { def group(&) = super { yield.tap { sleep 0.3 } } }); nil", on: [1])
        hand_over = "@job.hand_over; @comm = comm.shrink; @job.train(1)"
        expect(admit("@job = Job.new(sharded: true); #{hand_over}", hand_over).last).to be_exact
      end
    end
  end

  context "with host ranks", **Helpers::MODES.first.metadata, needs: %i[torch torch_hooks] do
    [false, true].each do |sharded|
      it "goes on wherever in the hand-over a newcomer dies with sharded: #{sharded}", :kills, :slow do
        begin_job("sharded: #{sharded}")
        parent = spare
        crew.run("def doomed(call) = fork { @comm = nil; join_job; die_at(call); Job.new(sharded: #{sharded}).hand_over; exit! }", on: [parent])
        [*1..13, *(16..34).step(3)].each do |call|
          crew.start("Process.wait2(doomed(#{call})).last.signaled?", on: [parent])
          expect(crew.try("grow_by(timeout: 30); @job.hand_over; comm.barrier", on: members)).to all(have_raised("PeerLostError"))
          crew.run("@comm = comm.shrink; nil", on: members) && crew.outcomes(of: [parent])
          expect(crew.run("@job.train(1)", on: members)).to be_exact
        end
      end

      it "refuses a newcomer that is unlike the members, who go on, with sharded: #{sharded}", :bad_input do
        begin_job("{}, {}, sharded: #{sharded}")
        newcomer = spare
        { "{}, { norm: true }" => /same model.*running_mean is missing on ranks 0, 1/m, "{}, { name: :Adam }" => /different optimizers.*Adam with/,
          "{}, { sharded: #{!sharded} }" => /different optimizers.*sharded/, "{}, { overlap: true }" => /same overlap:/ }.each do |models, message|
          _, outcomes = admit("@job = Job.new(#{models}, sharded: #{sharded}); @job.hand_over", newcomer:)
          expect(outcomes).to all(have_raised("MismatchError", message))
          crew.run("comm.abort!; @comm = nil", on: [newcomer])
          expect(crew.run("@comm = comm.shrink; @job.train(1)", on: members)).to be_exact
        end
      end

      it "names hand_over to ranks that leave it out with sharded: #{sharded}", :bad_input do
        begin_job("{}, {}, sharded: #{sharded}")
        expect(admit("Job.new(sharded: #{sharded})", "@job.train(1)").last).to all(have_attributes(message: /after grow, .*call hand_over/i))
        crew.start("@job = Job.new({}, {}, sharded: #{sharded}); @job.run.parallel.hand_over; @job.runs.last.step([2])", on: [2])
        crew.start("@job.run.parallel.hand_over; @job.runs.last.step([2])", on: members)
        expect(crew.outcomes).to all(have_attributes(message: /call hand_over/i))
        expect(crew.run("@job.hand_over; @job.train(1)")).to be_exact
      end
    end

    it "refuses a newcomer without the job's scheduler, and one as the root", :bad_input do
      begin_job("")
      make = "@model = Perceptron.new; @parallel = C::DataParallel.new(@model, comm); @optimizer = optimizer_of(:AdamW, @model.parameters)"
      expect(admit("#{make}; @parallel.hand_over").last).to all(have_raised("MismatchError", /StepLR.* on rank 0, but \[\] on rank 2/))
      crew.run("@scheduler = Torch::Optim::LRScheduler::StepLR.new(@optimizer, step_size: 3, gamma: 0.5); nil", on: [2])
      expect(crew.try("(@parallel ||= @job.run.parallel).hand_over")).to all(have_raised("MismatchError", /Make the same ones/))
      expect(crew.try("@parallel.hand_over(root: 2)")).to all(have_raised("MismatchError", /cannot be the root/))
      ["rank", "[nil, 1, 1][rank]", "[1, nil, nil][rank]"].each do |root|
        expect(crew.try("@parallel.hand_over(root: #{root})"))
          .to all(have_raised("MismatchError", /different roots: \w+ on rank 0, but \w+ on rank 1/))
      end
      expect(crew.try("@parallel.hand_over(optimizer: Run.new.optimizer)")).to all(have_raised("ArgumentError", /none of this model's/))
    end

    it "gives the state of a chosen root to a rank that is a step behind" do
      begin_job("")
      crew.run("run = @job.run; run.model.zero_grad; run.parallel.weight = (rows = share(rows_of(3))).size; run.sync(rows).clip_grad_norm(0.5)")
      crew.run("[@job.run.optimizer, @job.run.scheduler].each(&:step); @job.instance_variable_set(:@steps, 4)", on: [1])
      expect(crew.run("@job.hand_over(root: 1)")).to all(eq(4))
      expect(crew.run("@job.train(2)")).to be_exact
    end

    it "takes no state from the first rank after it has returned" do
      begin_job("")
      crew.run("(@healer = C::CommunicatorHealer.new(comm)).heal!([0], quorum: false)")
      crew.run("@job.train(2)", on: [1])
      expect(crew.run("@healer.recover!(0); [comm.rank, @job.hand_over]")).to eq([[0, 5], [1, 5]])
      expect(crew.run("@job.train(2)")).to be_exact
    end

    it "does not train from a newcomer's first values when the members have died before its DataParallel.new", :kills do
      begin_job("")
      admit("nil", "nil")
      lose(members, [])
      crew.run("comm.barrier rescue @comm = comm.shrink(quorum: false); nil", on: [2])
      expect(crew.try("Job.new", on: [2])).to all(have_raised("CommunicatorError", /No rank that is left.*Checkpoint/))
      expect(crew.run("@job = Job.new; @job.hand_over; @job.train(1); @job.steps", on: [2])).to eq([1])
    end

    it "takes no state from a rank that has got only part of another's" do
      begin_job("")
      crew.run("@job.run.model.parameters.each { _1.data.add!(1) }; nil", on: [0])
      crew.run("calls = 0; comm.define_singleton_method(:broadcast!) { |one, root:| (calls += 1) == 3 ? raise('cut short') : super(one, root:) }")
      expect(crew.try("@job.hand_over(root: 1)")).to all(have_raised("RuntimeError", /cut short/))
      expect(crew.run("@comm = comm.shrink; @job.hand_over; @job.train(1)")).to be_exact
    end

    it "names Checkpoint to a newcomer whose members have all died", :kills do
      begin_job("")
      admit("@job = Job.new; nil", "Thread.new { @job.hand_over } && nil")
      lose(members, []) && crew.run("@comm = comm.shrink(quorum: false); nil", on: [2])
      expect(crew.try("@job.hand_over", on: [2])).to all(have_raised("CommunicatorError", /No rank that is left.*Checkpoint/))
    end

    it "reshards before the first step, and a state of which some ranks have nothing" do
      make = "@model = Bag.new(a: :float64); @parallel = C::DataParallel.new(@model, comm); " \
             "@optimizer = C::ShardedOptimizer.new(@parallel) { Torch::Optim::SGD.new(_1, lr: 1, momentum: 0.5) }"
      step = "@parallel.hand_over; @optimizer.zero_grad; @model.a.sum.backward; @parallel.sync_gradients; @optimizer.step; listed(@model.a)"
      crew.run("#{make}; comm.waiting")
      expect(admit("#{make}; #{step}", step).last).to all(eq([-1.0] * 2))
      expect(admit("#{make}; #{step}", step, on: [0, 1, 2]).last).to all(eq([-2.5] * 2))
    end

    it "does not go back to shares that a checkpoint has made out of date", :kills do
      begin_job("sharded: true")
      Dir.mktmpdir do |folder|
        crew.run("@job.run.save(#{folder.inspect}); @job.train(1)")
        admit_to_job("sharded: true")
        crew.run("@job.run.load(#{folder.inspect})")
      end
      lose([2], members)
      expect(crew.try("@job.train(1)", on: members)).to all(have_raised("CommunicatorError", /no longer whole/))
    end

    it "does not take a state for whole after a step that has failed halfway" do
      begin_job("sharded: true")
      crew.run("def comm.all_gather(...) = raise('cut short')")
      expect(crew.try("@job.train(1)")).to all(have_raised("RuntimeError", /cut short/))
      expect(crew.try("@comm = comm.shrink; @job.hand_over")).to all(have_raised("CommunicatorError", /a step has failed.*Checkpoint/))
    end

    it "hands over what is frozen, and leaves members their own buffers if told to" do
      make = "@model = Scaled.new; @parallel = C::DataParallel.new(@model, comm, sync_buffers: false)"
      crew.run("#{make}; @model.factor.fill!(rank + 5); @model.parameters.first.requires_grad = false; comm.waiting")
      show = "@parallel.hand_over; [listed(@model.factor).first, @model.parameters.first.requires_grad?]"
      expect(admit("#{make}; #{show}", show).last).to eq([[5.0, false], [6.0, false], [5.0, false]])
    end

    it "shares a Sampler's rows with a newcomer, and lets all make their first DataParallel together" do
      crew.run("@sampler = C::Sampler.new(9, comm, shuffle: false); @sampler.indices(0); comm.waiting")
      rest = "[errors_of(steps: 2, sharded: true).max, @sampler.indices(0, skip: 3), roll_call]"
      expect(admit("@sampler = C::Sampler.new(9, comm, shuffle: false); #{rest}", rest).last).to match([3, 4, 5].map { [be < 1e-9, [_1, _1 + 3], 6] })
    end
  end
end
