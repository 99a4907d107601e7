# frozen_string_literal: true

# Processes may take turns on one GPU here, so the calls are few. 100 floats go as packets, and 17,000 as tiles.
RSpec.describe "Calls through slots" do
  Helpers::SLOT_MODES.each do |mode|
    context "with #{mode.name}", mode.metadata do
      let(:crew) { standing_crew(3) }

      # Each dtype's kernels take long to compile, so a machine with one GPU does that once.
      if [Helpers::MODES[3], Helpers::A_GPU_EACH].include?(mode)
        it "gives the reference's bits for every dtype, op and scale, as packets and as tiles" do
          cases = Reference::DTYPES.product(Reference::OPS, [nil]) + Reference::FLOATS.keys.product(Reference::OPS, [0.3])
          codes = Reference::DTYPES.to_h { |dtype| [dtype, Array.new(3) { Reference.codes(dtype, Random.new(_1)) }] }
          given = codes.to_h { |dtype, lists| [dtype, lists.map { |list| list.map { Reference.decode(_1, dtype) } }] }
          found = crew.run(<<~RUBY)
            codes, memory = #{codes}, foreign([0] * 20_000)
            #{cases}.map do |dtype, op, scale|
              unit = Reference.pack(codes[dtype][rank], dtype)
              binary = unit * (2 + (66_000 / unit.bytesize))
              whole = C::Buffer.wrap(memory, dtype:, nbytes: binary.bytesize).copy_from(binary)
              count = codes[dtype][rank].size
              [whole.slice(whole.size - count, count), whole.slice(0, whole.size - count)].each { comm.all_reduce(_1, op:, scale:) }
              whole.to_binary.unpack("a\#{unit.bytesize}" * (whole.size / count)).uniq.map { Reference.exact(Reference.unpack(_1, dtype)) }.uniq
            end
          RUBY
          expected = cases.map { |dtype, op, scale| [Reference.exact(Reference.reduce(given[dtype], dtype, op, scale || 1.0))] }
          expect(found.map { |results| cases.reject.with_index { |_, index| results[index] == expected[index] } }).to all(be_empty)
        end
      end

      it "reduces complex numbers and booleans" do
        expect(crew.run(<<~RUBY)).to all(eq([[[Complex(1.5, -3)], [[false, false, true]], [[false, true, true]]]] * 2))
          [1, 23_000].map do |copies|
            complex = comm.all_reduce(C::Buffer.from_binary([rank, -2].pack("f*") * copies, dtype: :complex64, device: comm.device), scale: 0.5)
            votes = %i[min max].map { comm.all_reduce(buffer([false, rank == 1, true] * copies, dtype: :bool), op: _1) }
            [complex.to_a.uniq, *votes.map { _1.to_a.each_slice(3).uniq }]
          end
        RUBY
      end

      it "makes every collective at addresses that are odd in another way in each process, and writes nothing beside its outputs" do
        expect(crew.run(<<~RUBY)).to all(all(be_empty))
          [[:uint8, 101, [0, 1, 2]], [:uint8, 66_001, [1, 8, 2]], [:float32, 101, [3, 0, 1]], [:float32, 17_000, [0, 1, 2]]].map do |dtype, count, leads|
            Repertoire.new(comm, count, dtype:, lead: leads[rank]).fill(0).make.wrong
          end
        RUBY
      end

      it "makes every collective in many phases, with as few blocks as any process allows" do
        expect(crew.run(<<~RUBY)).to all(be_empty)
          @comm = with_env("IGNIS_TILE_BYTES" => "16", "IGNIS_MAX_BLOCKS" => %w[128 2 5][rank]) { open_communicator }
          Repertoire.new(comm, #{mode.gpus > 1 ? 5003 : 1203}, lead: rank / 2).fill(0).make.wrong
        RUBY
      end

      it "makes every collective in one group", :memcheck do
        expect(crew.run(<<~RUBY)).to all(all(be_empty))
          all = [100, 17_000].map { Repertoire.new(comm, _1).fill(0) }
          comm.group { all.each(&:make) }
          all.map(&:wrong)
        RUBY
      end

      { virtual_memory: {}, pooled_memory: { real_gpu: true } }.each do |allocator, tags|
        it "takes #{allocator.to_s.tr("_", " ")}", tags do
          expect(crew.run(<<~RUBY)).to all(all(be_empty))
            [100, 100_000].map do |count|
              Repertoire.new(comm, count, calls: %i[all_reduce all_to_all]) { Cuda.#{allocator}(_1, comm.device) }.fill(0).make.wrong
            end
          RUBY
        end
      end

      it "follows a new tensor and a new scale in each call of one shape, and leaves the earlier tensors alone" do
        expect(crew.run(<<~RUBY)).to all(eq([[[3], [12], [9], [24]]] * 2))
          stream = C::Stream.new(device: comm.device)
          [100, 17_000].map do |count|
            tensors = Array.new(4) { |step| (step + rank).odd? ? foreign([rank + step] * count) : buffer([rank + step] * count) }
            tensors.each_with_index { |tensor, step| comm.all_reduce(tensor, scale: 1 + (step % 2), stream:) }
            stream.synchronize
            tensors.map { _1.to_a.uniq }
          end
        RUBY
      end

      it "reduces hundreds of tensors at once, and then others of their shapes" do
        sizes = Array.new(300) { _1 == 150 ? 17_001 : _1 % 41 }
        expected = Array.new(3) { |round| sizes.flat_map.with_index { |size, index| ([3 * (index + round + 1)] * size) + [-1] } }
        expect(crew.run(<<~RUBY)).to all(eq(expected))
          sizes, stream = #{sizes}, C::Stream.new(device: comm.device)
          starts = sizes.each_with_object([0]) { |size, list| list << (list.last + size + 1) }
          wholes = Array.new(3) { |round| foreign(sizes.flat_map.with_index { |size, index| ([index + round + rank] * size) + [-1] }) }
          wholes.each { |whole| comm.all_reduce_many(sizes.zip(starts).map { |size, start| C::Buffer.wrap(whole).slice(start, size) }, stream:) }
          stream.synchronize
          values(wholes)
        RUBY
      end

      it "checks the tensors of a call that it has made before", :bad_input do
        crew.run("@a, @b = Array.new(2) { foreign([1] * 100) }; 2.times { comm.all_reduce_many([@a, @b], op: :max) }")
        ["@a", "buffer([1] * 100).freeze", "foreign([1] * 100).tap(&:free)", "C::Buffer.from([1] * 100, device: :cpu)"].each do |second|
          expect(crew.try("comm.all_reduce_many([@a, rank == 1 ? #{second} : @b], op: :max); nil"))
            .to match([have_raised("MismatchError"), have_raised(/ArgumentError|FrozenError/), have_raised("MismatchError")])
        end
        expect(crew.run("values(comm.all_reduce_many([@a, @b])).flatten.uniq")).to all(eq([3]))
      end

      # Each step changes the start of one tensor, so any two that overlap or change places give other numbers.
      def burst(crew, lanes)
        crew.run(<<~RUBY)
          streams, comms = Array.new(2) { C::Stream.new(device: comm.device) }, [comm, open_communicator]
          lanes = #{lanes}.map { |on, by| [comms[by], streams[on], *Array.new(2) { C::Buffer.wrap(foreign(Array.new(17_000) { (_1 % 7) + rank })) }] }
          #{steps}.each do |call, count, algorithm|
            lanes.each do |by, stream, tensor, spare|
              part, received = [tensor, spare].map { _1.slice(0, count) }
              next by.all_reduce(part, algorithm:, stream:) if call == :all_reduce

              by.exchange(part, to: (rank + 1) % 3, into: received, from: (rank - 1) % 3, stream:)
              by.broadcast(received, root: 1, into: part, stream:)
            end
          end
          streams.each(&:synchronize)
          lanes.map { _1[2].to_a }.tap { comms.last.destroy! }
        RUBY
      end

      def steps
        [[:exchange, 50, :auto], [:all_reduce, 100, :auto], [:all_reduce, 17_000, :auto], [:all_reduce, 200, :ring],
         [:all_reduce, 100, :direct], [:exchange, 16_500, :auto], [:all_reduce, 300, :auto]]
      end

      def after_burst
        steps.inject(Array.new(3) { |rank| Array.new(17_000) { (_1 % 7) + rank } }) do |rows, (call, count)|
          start = call == :all_reduce ? sum_of(rows.map { _1.first(count) }) : rows.first.first(count)
          rows.map { start + _1.drop(count) }
        end
      end

      { "on one stream" => [[0, 0]], "that alternates between two streams and two communicators" => [[0, 0], [1, 0], [1, 1], [0, 1]] }
        .each do |where, lanes|
        it "keeps packets, tiles, messages and rings in order in a burst #{where}" do
          expect(burst(crew, lanes).zip(after_burst).map { |found, row| found.map { _1 == row } }).to all(all(be(true)))
        end
      end

      it "lets another stream work while a call waits for a late peer" do
        expect(crew.run(<<~RUBY)).to all(eq([false, [3], [7]]))
          stream, other = C::Stream.new(device: comm.device), Cuda.non_blocking_stream(comm.device)
          tensor, own = foreign([rank] * 100_000), foreign([0] * 100_000)
          work = ->(number) do
            Cuda.on(comm.device) { Cuda.call(:cuMemsetD32Async, own.data_ptr, [number].pack("f").unpack1("L"), 100_000, other) }
            Cuda.on(comm.device) { Cuda.call(:cuStreamSynchronize, other) }
          end
          # A kernel's first use waits for the GPU.
          work.call(1)
          comm.all_reduce(own)
          is_complete = C::Communicator.open(host_ranks: 1, rank:, world_size: 3, timeout: 10) do |hosts|
            call = -> { comm.all_reduce(tensor, stream:); work.call(7) unless rank == 2; stream.completed?.tap { hosts.barrier } }
            rank == 2 ? Cuda.holding(stream.handle, comm.device) { call.call } : call.call
          end
          stream.synchronize
          work.call(7) if rank == 2
          [is_complete, tensor.to_a.uniq, own.to_a.uniq]
        RUBY
      end
    end
  end

  %w[0 129 many].each do |blocks|
    it "refuses IGNIS_MAX_BLOCKS=#{blocks}", :bad_input do
      expect { communicator(2, env: { "IGNIS_MAX_BLOCKS" => blocks }) }.to raise_error(ArgumentError, /IGNIS_MAX_BLOCKS.*1 to 128/)
    end
  end
end
