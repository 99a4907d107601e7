# frozen_string_literal: true

RSpec.describe C::DistributedBuffer do
  mib = 1 << 20
  host, _, gpu = Helpers::MODES

  [[host, :host], [gpu, :host], [gpu, :gpu]].each do |mode, location|
    context "with #{mode.name}, on :#{location}", mode.metadata do
      let(:crew) { standing_crew(3).tap { _1.run("@env = C::DistributedEnv.new(comm); nil") } }
      let(:make) { "@table = C::DistributedBuffer.new(#{(6 * mib) + 1}, env: @env, location: :#{location})" }

      it "is rounded up, zeroed and contiguous, and shows every write to all" do
        expect(crew.run(<<~RUBY)).to all(eq([[12 * mib, 4 * mib, 3, [0]], [[0, 0], [1, 1], [2, 2]].rotate(-1), [7], true]))
          #{make}
          view, each = @table.view(dtype: :int32), @table.shard_size / 4
          shape = [@table.total_size, @table.shard_size, @table.num_shards, view.to_binary.squeeze.bytes]
          @env.barrier
          view.slice((rank + 1) % 3 * each, each).fill(rank)
          @env.barrier
          ends = Array.new(3) { |shard| [0, each - 1].flat_map { view.slice((shard * each) + _1, 1).to_a } }
          @env.barrier
          view.slice(each - 2, 4).fill(7) if rank == 2
          @env.barrier
          [shape, ends, view.slice(each - 2, 4).to_a.uniq, @table.local_shard.address == @table.ptr.to_i + (rank * @table.shard_size)]
        RUBY
      end

      it "lasts while any process has it, and frees its views with destroy!" do
        crew.run("#{make}; @view = @table.view; @table.local_shard.fill(rank); @env.barrier")
        expect(crew.try("@table.destroy!; GC.start; @view.to_a", on: [0, 1])).to all(have_raised("ArgumentError", /freed/))
        expect(crew.run("@view.slice(#{mib}, 1).to_a", on: [2])).to eq([[1]])
      end

      it "raises everywhere if the sizes differ, or one process refuses", :bad_input do
        of_size = ->(size) { crew.try("C::DistributedBuffer.new(#{size}, env: @env, location: :#{location})") }
        expect(of_size["rank + 1"]).to all(have_raised("MismatchError", /of \d bytes.*of \d bytes/))
        expect(of_size["rank - 1"].map(&:name)).to eq(%w[ArgumentError ArgumentError MismatchError])
        expect(of_size["2**50"]).to all(have_raised("DeviceError", /Out of memory/))
      end
    end
  end

  it "lets kernels address it on the host", gpu.metadata do
    expect(standing_crew(3).run(<<~RUBY)).to all(eq([1, 2, 3]))
      table = C::DistributedBuffer.new(1, env: C::DistributedEnv.new(comm), location: :host)
      Cuda.on(0) { Cuda.call(:cuMemsetD32Async, table.ptr.address + ((rank + 1) % 3 * table.shard_size), (rank + 1) % 3 + 1, 9, 0) }
      comm.barrier
      Array.new(3) { table.ptr.get_int32(_1 * table.shard_size) }
    RUBY
  end

  it "gives no shard of a GPU to a process on the host", gpus: 1 do
    expect(crew_of(3).run(<<~RUBY)).to eq([[2, false, [1, 2]], [2, true, [1, 2]], [2, true, [1, 2]]])
      env = C::DistributedEnv.new(C::Communicator.from_env(device: rank.zero? ? :cpu : 0))
      table = C::DistributedBuffer.new(1, env:, location: :gpu)
      held = !table.local_shard&.fill(rank).nil?
      env.barrier
      [table.num_shards, held, [0, table.shard_size / 4].flat_map { table.view.slice(_1, 1).to_a }]
    RUBY
  end

  it "raises everywhere if one process cannot allocate its shard" do
    crew = crew_of(3).tap { _1.run("roll_call") }
    crew.run("Process.setrlimit(:FSIZE, 1 << 20)", on: [1])
    outcomes = crew.try("C::DistributedBuffer.new(1, env: C::DistributedEnv.new(comm), location: :host)")
    expect(outcomes).to match([/Rank 1 could not/, /\AOut of memory/, /Rank 1 could not/].map { have_raised("DeviceError", _1) })
    expect(crew.run("roll_call")).to all(eq(6))
  end

  it "takes a user's own env, with no communicator" do
    Dir.mktmpdir do |folder|
      expect(crew_of(2).run(<<~RUBY)).to all(eq([1, 2]))
        env = Struct.new(:rank, :local_device, :round).new(rank, -1, 0)
        def env.single_host? = true
        def env.all_gather(string)
          paths = [0, 1].map { "#{folder}/\#{round}.\#{_1}" }.tap { self.round += 1 }
          File.binwrite("\#{paths[rank]}~", string).then { File.rename("\#{paths[rank]}~", paths[rank]) }
          paths.map { |path| sleep 0.01 until File.exist?(path); File.binread(path) }
        end
        table = C::DistributedBuffer.new(8, env:, location: :host)
        table.local_shard.fill(rank + 1).then { env.all_gather("") }
        [0, table.shard_size / 4].flat_map { table.view.slice(_1, 1).to_a }
      RUBY
    end
  end

  it "works in one process, and says when there is no GPU to hold it", :bad_input do
    env = C::DistributedEnv.new(communicator(2))
    expect(described_class.new(5, env:, location: :host)).to have_attributes(num_shards: 1, total_size: 2 * mib, inspect: /host 1 x/)
    expect { described_class.new(5, env:, location: :gpu) }.to raise_error(ArgumentError, /location: :host/)
    expect { described_class.new(5, env: nil) }.to raise_error(ArgumentError, /like a DistributedEnv/)
  end

  it "shares the table of examples/embedding_table.rb between four processes", :slow do
    out, err, = ruby(File.join(ROOT, "exe/ignis-collective"), "run", "-n", "4", File.join(ROOT, "examples/embedding_table.rb"), "32000")
    expect(out.lines.sort).to match(Array.new(4) { /rank #{_1}: 200 of 200 updated rows are right, in 4 of 4 shards/ }), err
  end

  describe C::DistributedEnv do
    it "exchanges binary Strings of any length between processes" do
      expect(standing_crew(3).run(<<~RUBY)).to eq(Array.new(3) { [_1, 3, -1, true, "\xFF\0".b, [0, 1_500_000, 3_000_000], ["", "1", "2"]] })
        env = C::DistributedEnv.new(open_communicator(2))
        all = env.all_gather(rank.to_s * 1_500_000 * rank)
        [env.rank, env.world_size, env.local_device, env.single_host?, env.broadcast(("\\xFF\\0" if rank == 2), root: 2), all.map(&:size), all.map(&:squeeze)]
      RUBY
    end
  end
end
