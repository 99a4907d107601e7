# frozen_string_literal: true

RSpec.describe "Collectives between processes" do
  it "gets more shapes right than its cache holds, and the first ones again", mode: Helpers::MODES.first do
    expect(standing_crew(3).run(<<~RUBY)).to all(eq([[3]]))
      [*1..20_000, *1..100].map { comm.all_reduce("\\1".b * _1, dtype: :uint8).squeeze.bytes }.uniq
    RUBY
  end

  Helpers::PROCESS_MODES.each do |mode|
    context "with #{mode.name}", mode.metadata do
      let(:crew) { standing_crew(3) }

      [[1, 1, 1], [2, 2, 2], [1, 3, 2]].each do |local_ranks|
        it "gets random calls right, #{local_ranks} ranks a process, in tiny windows and tiles" do
          expect(crew.run(<<~RUBY)).to all(eq(local_ranks.sum))
            ENV["IGNIS_TILE_BYTES"] = "#{mode.gpus.zero? ? 128 : 1024}"
            @comm = open_communicator(#{local_ranks})
            ENV["IGNIS_TILE_BYTES"] = nil
            #{mode.gpus.zero? ? 400 : 70}.times { |seed| Trial.new(comm, seed + #{local_ranks.max}000).run }
            comm.size
          RUBY
        end
      end

      it "gets large random calls right", :memcheck do
        expect(crew.run("50.times { |seed| Trial.new(comm, seed, largest: 2_000_000).run }")).to all(eq(50))
      end

      it "describes its ranks" do
        expect(crew.run("@comm = open_communicator(2); [comm.rank, comm.world_size, comm.size, comm.local_ranks, comm.shard_range(7, 3)]"))
          .to eq(Array.new(3) { [_1, 3, 6, [2 * _1, (2 * _1) + 1], [6, 1]] })
      end

      it "returns the root's results only in its process" do
        expect(crew.run("values([comm.reduce(buffer([rank + 1]), root: 1), comm.gather(buffer([rank] * rank), root: 2)])"))
          .to eq([[nil, nil], [[6], nil], [nil, [[], [1], [2, 2]]]])
      end

      it "overwrites the tensor of a broadcast outside the root's process, and puts its view first" do
        expect(crew.run(<<~RUBY)).to eq([[[[1], [1]], [1], 0], [[[1], [1]], [1], 1], [[[1], [1]], [1], 0]])
          @comm = open_communicator(2)
          tensor = C::Buffer.from([rank], device: comm.devices[rank == 1 ? 1 : 0])
          copies = comm.broadcast(tensor, root: 3)
          [values(copies), tensor.to_a, copies.map(&:address).index(tensor.address)]
        RUBY
      end

      it "repeats a call while some processes change their tensors" do
        expect(crew.run(<<~RUBY)).to all(eq([[3], [6], [9], [12], [15], [18]] * 2))
          [1, 5000].flat_map do |size|
            tensors = Array.new(rank + 1) { buffer([0] * size) }
            (1..6).map { |step| comm.all_reduce(tensors[step % tensors.size].fill(step)).to_a.uniq }
          end
        RUBY
      end

      it "folds in rank order, with the bits of the reference" do
        crew.run("@comm = open_communicator(reproducible: true); nil") if mode.per_host
        cases = Reference::DTYPES.product(%i[sum avg min], [1, 70])
        codes = Reference::DTYPES.to_h { |dtype| [dtype, Array.new(3) { Reference.codes(dtype, Random.new(_1)) }] }
        found = crew.run(<<~RUBY)
          codes = #{codes}
          #{cases}.map do |dtype, op, copies|
            tensor = C::Buffer.from_binary(Reference.pack(codes[dtype][rank] * copies, dtype), dtype:, device: comm.device)
            Reference.exact(Reference.unpack(comm.all_reduce(tensor, op:).slice(tensor.size - 158, 158).to_binary, dtype))
          end
        RUBY
        given = codes.to_h { |dtype, lists| [dtype, lists.map { |list| list.map { Reference.decode(_1, dtype) } }] }
        expect(found).to all(eq(cases.map { |dtype, op| Reference.exact(Reference.reduce(given[dtype], dtype, op)) }))
      end

      it "reduces 2,000 tensors of mixed dtypes at once" do
        expect(crew.run(<<~RUBY)).to all(eq(Array.new(2000) { [3 * (_1 + 1)] * (_1 % 7) }))
          values(comm.all_reduce_many(Array.new(2000) { buffer([_1 + rank] * (_1 % 7), dtype: _1.odd? ? :int32 : :float64) }))
        RUBY
      end

      it "keeps several communicators apart" do
        expect(crew.run(<<~RUBY)).to all(eq([[3], [2], 6]))
          other = open_communicator
          calls = [[comm, :sum], [other, :max]].map { |one, op| Thread.new { Array.new(20) { one.all_reduce(buffer([rank]), op:).to_a }.uniq } }
          [*calls.flat_map(&:value), roll_call].tap { other.destroy! }
        RUBY
      end

      it "starts again after destroy!, and leaks neither memory nor descriptors" do
        growth = crew.run(<<~RUBY)
          cycle = -> { comm.initialize!.all_reduce(buffer([1] * 9000)).free; comm.barrier; comm.destroy! }
          measure = -> { sleep 0.1; C.memory_usage; [Dir.children("/proc/self/fd").size, File.read("/proc/self/maps").scan("ignis-collective (deleted)").size] }
          before = 2.times { cycle.call }.then { measure.call }
          8.times { cycle.call }
          measure.call.zip(before).map { _1 - _2 }
        RUBY
        expect(growth.flatten).to all(be <= 4)
      end

      it "names its transport" do
        expected = { [0, nil] => :shared_memory, [1, nil] => Crew::SHARED_GPU, [1, "streams"] => :p2p }.fetch([mode.gpus, mode.isolate], :host_staged)
        found = crew.run("comm.explain(:all_reduce, bytes: 1024)[:transports]")
        next expect(found).to all(include(:ucx)) if mode.per_host

        between_gpus = include(:nvlink).or(include(:pcie_p2p)).or(eq([:host_staged]))
        expect(found).to all(mode.gpus > 1 ? between_gpus : eq([expected]))
      end
    end
  end

  context "with host tensors of other kinds" do
    let(:crew) { standing_crew(3) }

    it "reduces Strings, FFI memory and slices of an IO::Buffer with each other", needs: :ffi do
      expect(crew.run(<<~RUBY)).to all(eq([[3], [3]]))
        [2, 50_000].map do |count|
          binary = [rank].pack("f") * count
          whole = IO::Buffer.new(binary.bytesize + 8).tap { _1.set_string(binary, 8) }
          tensor = rank == 2 ? whole.slice(8, binary.bytesize) : [binary, FFI::MemoryPointer.new(binary.bytesize).put_bytes(0, binary)][rank]
          (@kept ||= []) << tensor # Ruby 3.1 may crash when it collects a slice together with its source
          C::Buffer.wrap(comm.all_reduce(tensor)).to_a.uniq
        end
      RUBY
    end

    it "reduces a short String by its keywords, and leaves its copies alone" do
      expect(crew.run(<<~RUBY)).to eq(Array.new(3) { [[2] * 40, [_1] * 40, true] })
        original = [rank].pack("s") * 40
        tensor = original.dup
        result = comm.all_reduce([tensor], op: :max, dtype: :int16, algorithm: :ring, stream: nil, async: false)
        [tensor.unpack("s*"), original.unpack("s*"), result.first.equal?(tensor)]
      RUBY
    end

    ["comm.all_reduce(tensor)", "comm.broadcast!(tensor, root: 1)", "comm.reduce_scatter('x' * 8 * comm.size, into: tensor)"].each do |call|
      it "keeps another thread from changing a short String during #{call}" do
        code = "tensor = 'x' * 8; once_waiting { report(outcome { tensor.clear }) } if rank.zero?; [#{call}.bytesize, tensor.reverse!.bytesize]"
        crew.run("roll_call")
        expect(crew.try(code, on: [0])).to all(have_raised("RuntimeError", /locked/))
        crew.run(code, on: [1, 2])
        expect(crew.outcomes(of: [0])).to eq([[8, 8]])
      end
    end

    it "gives plain bytes the dtype that they all divide into" do
      expect(crew.run("[4, rank + 3].map { |size| comm.all_gather('x' * size).map(&:dtype).uniq }")).to all(eq([[:float32], [:uint8]]))
    end

    it "moves 2**31 + 16 bytes", :slow do
      expect(crew_of(2).run(<<~RUBY)).to all(eq([7]))
        tensor = C::Buffer.empty((2**31) + 16, dtype: :uint8)
        last = tensor.slice(tensor.size - 1, 1).fill(rank.zero? ? 7 : 0)
        comm.broadcast!(tensor)
        last.to_a
      RUBY
    end
  end
end
