# frozen_string_literal: true

require "fileutils"
require "json"

RSpec.describe C::Checkpoint do
  let(:folder) { Dir.mktmpdir }
  let(:path) { File.join(folder, "run") }
  let(:setup) { "require #{File.join(ROOT, "spec/rank/training").inspect}; @path = #{path.inspect}" }
  let(:crew) { standing_crew(3).tap { _1.run(setup) } }

  after { FileUtils.rm_rf(folder) }

  def saved_file(name) = Dir[File.join(path, "save-*", name)].min

  TRAINING_MODES.each do |mode|
    context "with #{mode.name}", **mode.metadata, needs: :torch do
      [false, true].product([false, true]).each do |was_sharded, sharded|
        it "resumes #{was_sharded ? "a sharded" : "a plain"} run of three ranks as #{sharded ? "a sharded" : "a plain"} one of two" do
          expect(crew.run(<<~RUBY).first(2)).to all(match([nil, { "step" => 3 }, be < 1e-9]))
            first, alone = Run.new(on: comm, sharded: #{was_sharded}), Run.new
            nothing = first.load(@path)
            3.times { |step| first.step(share(rows_of(step))) && first.save(@path, step: step + 1) }
            7.times { alone.step(rows_of(_1)) }
            if (pair = comm.split(color: (0 if rank < 2)))
              resumed = Run.new(on: pair, sharded: #{sharded}, seed: 9)
              state = resumed.load(@path, pair)
              (3...7).each { resumed.step(share(rows_of(_1), pair)) }
              [nothing, state, resumed.distance(alone)].tap { pair.destroy! }
            end
          RUBY
          expect(Dir.children(path).size).to eq(2)
        end
      end

      [false, true].each do |sharded|
        it "takes a running #{sharded ? "sharded" : "plain"} model back to before a parameter's first gradient" do
          expect(crew.run(<<~RUBY)).to all(be < 1e-9)
            run, alone = Run.new(on: comm, sharded: #{sharded}), Run.new
            [run.step([2]), run.save(@path), run.step([1]), run.load(@path), run.step([3]), run.step([1])]
            [2, 3, 1].each { alone.step([_1]) }
            run.distance(alone)
          RUBY
        end
      end

      it "gives a plain Adagrad the state of a sharded one that has an empty parameter" do
        expect(crew.run(<<~RUBY)).to all(match([be_within(1e-6).of(-1 - Math.sqrt(0.5))]))
          [true, false].map do |sharded|
            parallel = C::DataParallel.new(model = Bag.new(a: :float32).add(size: 0, b: :float32), comm)
            optimizer = Torch::Optim::Adagrad.new(model.parameters, lr: 1).then { |plain| sharded ? C::ShardedOptimizer.new(parallel) { plain } : plain }
            C::Checkpoint.load(@path, comm, model:, optimizer:)
            [model.parameters.sum(&:sum).backward, parallel.sync_gradients, optimizer.step, C::Checkpoint.save(@path, comm, model:, optimizer:)]
            listed(model.a).uniq
          end.last
        RUBY
      end

      it "keeps buffers, tied and strided tensors, and every dtype" do
        expect(crew.run(<<~RUBY)).to all(be(true))
          build = ->(seed) { Stack.new(seed:).tap { _1.add_module("bag", Bag.new(a: :bfloat16, b: :float16, c: :complex64, d: :complex128).add(size: 0, e: :float32)) } }
          saved, loaded = build.call(1), build.call(2)
          saved.bag.parameters.each { _1.data.fill!(3) }
          C::Checkpoint.save(@path, comm, model: saved)
          state(loaded) != state(saved) && C::Checkpoint.load(@path, comm, model: loaded) == {} && state(loaded) == state(saved)
        RUBY
      end

      it "restores each rank's random generators", needs: %i[torch torch_hooks] do
        before, after = crew.run(<<~RUBY).transpose
          run = Run.new.tap { Torch.manual_seed(rank) }
          draw = -> { [Torch.rand(2).to_a, Torch.rand(2, device: place).cpu.to_a] }
          [run.save(@path).then { draw.call }, run.load(@path).then { draw.call }]
        RUBY
        expect(after).to eq(before).and(satisfy { _1.uniq.size == 3 })
      end
    end
  end

  context "with host processes", **Helpers::MODES.first.metadata, needs: :torch do
    def save_first = crew.run("@run = Run.new(on: comm, sharded: true); @run.step([1]); @run.save(@path, step: 1)")
    def flip(file, place) = File.open(file, "r+b") { _1.pwrite((_1.pread(1, place).ord ^ 1).chr, place) }

    { "a changed weight" => [/checksum has changed/, -> { flip(saved_file("model-00001*"), 9000) }],
      "a changed moment" => [/checksum has changed/, -> { flip(saved_file("optimizer-00002*"), 9000) }],
      "a cut file" => [/not a whole safetensors file/, -> { File.truncate(saved_file("model-00000*"), 5000) }],
      "an empty file" => [/not a whole safetensors file/, -> { File.truncate(saved_file("model-00000*"), 0) }],
      "a missing file" => [/No such file/, -> { File.delete(saved_file("optimizer-00001*")) }],
      "a changed manifest" => [/manifest.json is damaged/, -> { flip(saved_file("manifest.json"), 17) }],
      "a missing pointer" => [/has lost its checkpoint.json/, -> { File.delete("#{path}/checkpoint.json") }],
      "another program's pointer" => [/another program's/, -> { File.write("#{path}/checkpoint.json", "[1]") }],
      "a later version" => [/version 2/, -> { File.write("#{path}/checkpoint.json", File.read("#{path}/checkpoint.json").sub(":1,", ":2,")) }],
      "another program's folder" => [/model.pth but no/, -> { FileUtils.rm_r(Dir["#{path}/*"]) && File.write("#{path}/model.pth", "") }],
      "a file" => [/is a file/, -> { FileUtils.rm_r(path) && File.write(path, "") }] }.each do |name, (message, damage)|
      it "refuses #{name} on every rank, and changes nothing" do
        save_first
        instance_exec(&damage)
        expect(crew.try("@other = Run.new(seed: 5); @other.load(@path)")).to all(have_raised("CheckpointError", message))
        expect(crew.run("[@other.distance(Run.new(seed: 5)), roll_call]")).to all(eq([0, 6]))
      end
    end

    it "refuses another model, another optimizer, and a missing scheduler" do
      save_first
      expect(crew.try("Run.new(norm: true).load(@path)")).to all(have_raised("CheckpointError", /another model: body.1.bias is missing there/))
      expect(crew.try("Run.new(:SGD).load(@path)")).to all(have_raised("CheckpointError", /is of Torch::Optim::AdamW/))
      code = "model = Perceptron.new; C::Checkpoint.load(@path, comm, model:, optimizer: optimizer_of(:AdamW, model.parameters))"
      expect(crew.try(code)).to all(have_raised("CheckpointError", /had a scheduler/))
    end

    it "refuses to save ranks that differ, or a state that is no JSON", :bad_input do
      expect(crew.try("Run.new(seed: rank).save(@path)")).to all(have_raised("MismatchError", /holds one model/))
      expect(crew.try("Run.new.tap { |run| rank.times { run.scheduler.step } }.save(@path)"))
        .to all(have_raised("MismatchError", /optimizers differ/))
      expect(crew.try("Run.new.save(@path, at: Time.now)")).to all(have_raised("ArgumentError", /Only JSON values/))
      expect(File).not_to exist(path)
    end

    it "says what it needs where the ranks share no folder" do
      save_first
      expect(crew.try("@run.save(@path + (rank == 2 ? '2' : ''))")).to all(have_raised("CheckpointError", /all hosts share/))
      expect(crew.try("@run.load(@path + (rank == 2 ? '2' : ''))")).to all(have_raised("CheckpointError", /all hosts share/))
    end

    it "keeps the last checkpoint when a rank has no room" do
      save_first
      limit = "trap('XFSZ', 'IGNORE'); Process.setrlimit(:FSIZE, %s, Process::RLIM_INFINITY)"
      crew.run(format(limit, 100_000), on: [1])
      outcomes = crew.try("@run.step([2]); @run.save(@path, step: 2)")
      crew.run(format(limit, "Process::RLIM_INFINITY"))
      expect(outcomes).to all(have_raised("CheckpointError", /File too large/))
      expect([crew.run("@run.load(@path)").uniq, Dir.children(path).size]).to eq([[{ "step" => 1 }], 2])
    end

    it "leaves a whole checkpoint wherever a rank is killed", :slow do
      expect(script_output(<<~RUBY).split.uniq.sort).to eq(%w[finished killed])
        require "torch"; require "ignis-collective"
        C, path, model = Ignis::Collective, #{path.inspect}, Torch::NN::Linear.new(3, 3)
        save = ->(comm, value) { model.parameters.each { _1.data.fill!(value) } && C::Checkpoint.save(path, comm, model:, state: { value: }) }
        (1..).each do |countdown|
          C.spawn(1, device: :cpu) { save.call(_1, 1) }
          outcome = C.spawn(2, device: :cpu) do |comm|
            kill = TracePoint.new(:c_return) { Process.kill(:KILL, $$) if %i[write fsync rename unlink mkdir rmdir].include?(_1.method_id) && (countdown -= 1).zero? }
            kill.enable if comm.rank.zero?
            save.call(comm, 2).tap { kill.disable }
          end rescue nil
          values = C.spawn(1, device: :cpu) { [C::Checkpoint.load(path, _1, model:)["value"], *model.parameters.flat_map(&:to_a)].flatten.map(&:to_i).uniq }
          puts(values == [[2]] || values == [[1]] && !outcome ? (outcome ? :finished : :killed) : :broken)
          break if outcome
        end
      RUBY
    end

    it "writes weights in the safetensors format" do
      crew.run("model = Bag.new(a: :float32); model.a.data.fill!(1.5); C::Checkpoint.save(@path, comm, model:)")
      bytes = File.binread(saved_file("model-*"))
      length = bytes.unpack1("Q<")
      expect(JSON.parse(bytes[8, length])["a"]).to eq("dtype" => "F32", "shape" => [2], "data_offsets" => [0, 8])
      expect(bytes[(8 + length)..].unpack("e*")).to eq([1.5, 1.5])
    end
  end

  it "reads another program's safetensors", needs: :torch do
    header = JSON.generate(b: { dtype: "I16", shape: [2, 1], data_offsets: [0, 4] }, a: { dtype: "F64", shape: [], data_offsets: [4, 12] })
    File.binwrite(path, [header.size, header, -1, 7, 0.25].pack("Q<a*s<2E"))
    expect(described_class.read(path).transform_values { [_1.shape, _1.flatten.to_a] }).to eq("a" => [[], [0.25]], "b" => [[2, 1], [-1, 7]])
  end

  # Two ranks have taken one sharded step from weights of 1, on the gradient 0...100, with lr: 0.5 and momentum: 0.5.
  it "opens a checkpoint of version 1", needs: :torch do
    model = Torch::NN::Linear.new(100, 1, bias: false)
    optimizer = Torch::Optim::SGD.new(model.parameters, lr: 9)
    expect(described_class.load(File.join(ROOT, "spec/fixtures/checkpoints/version-1"), communicator(1), model:, optimizer:)).to eq("rows" => 2)
    optimizer.step
    expect(model.weight.to_a).to eq([Array.new(100) { 1 - (0.75 * _1) }])
  end

  it "fills each of several local ranks", needs: :torch do
    models = Array.new(3) { Torch::NN::Linear.new(2, 2) }
    described_class.save(path, communicator(1), model: models.first)
    described_class.load(path, communicator(2), model: models.drop(1))
    expect(models.map { _1.weight.to_a }.uniq.size).to eq(1)
  end
end
