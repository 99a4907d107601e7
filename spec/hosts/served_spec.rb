# frozen_string_literal: true

# Over TCP, a real UCX copies GPU memory through the driver. So these make no other use of the GPU while a call is queued.
RSpec.describe "Calls on streams that give UCX GPU memory", :nvidia do
  Helpers::SERVED_MODES.each do |mode|
    context "with #{mode.name}", mode.metadata do
      let(:crew) { standing_crew(3).tap { _1.run("@stream = C::Stream.new(device: comm.device); nil") } }

      it "says so in explain" do
        expect(crew.run("comm.explain(:all_reduce, bytes: 4)[:ucx]")).to all(include(gpu_direct: true, gpu_direct_on_streams: true))
      end

      it "makes every collective at odd addresses, also in many windows, and writes nothing beside its outputs", :memcheck do
        expect(crew.run(<<~RUBY)).to all(all(be_empty))
          [[nil, :float32, 17_000], [nil, :uint8, 1001], ["256", :float32, 2003]].map do |tile_bytes, dtype, count|
            comm.destroy!
            @comm = with_env("IGNIS_TILE_BYTES" => tile_bytes) { open_communicator }
            Repertoire.new(comm, count, dtype:, lead: rank).fill(0).make(stream: @stream).tap { @stream.synchronize }.wrong
          end
        RUBY
      end

      it "gives the reference's bits for every dtype, op and scale, with all dtypes in one call" do
        cases = Reference::OPS.product([nil]) + [[:sum, 0.3]]
        dtypes = ->(scale) { scale ? Reference::FLOATS.keys : Reference::DTYPES }
        codes = Reference::DTYPES.to_h { |dtype| [dtype, Array.new(3) { Reference.codes(dtype, Random.new(_1)) }] }
        found = crew.run(<<~RUBY)
          #{cases.map { |op, scale| [op, scale, dtypes[scale]] }}.map do |op, scale, dtypes|
            tensors = dtypes.map { C::Buffer.from_binary(Reference.pack(#{codes}[_1][rank], _1), dtype: _1, device: comm.device) }
            comm.all_reduce_many(tensors, op:, scale:, algorithm: :direct, stream: @stream)
            @stream.synchronize
            tensors.map { Reference.exact(Reference.unpack(_1.to_binary, _1.dtype)) }
          end
        RUBY
        given = ->(dtype) { codes[dtype].map { |list| list.map { Reference.decode(_1, dtype) } } }
        expect(found).to all(eq(cases.map { |op, scale| dtypes[scale].map { Reference.exact(Reference.reduce(given[_1], _1, op, scale || 1.0)) } }))
      end

      it "carries partial sums of narrow floats in float32", :memcheck do
        expect(crew.run(<<~RUBY)).to all(eq([[258], [60_000], [18], [10]]))
          [[[256, 1, 1], :bfloat16], [[60_000] * 3, :float16, :avg], [[16, 1, 1], :float8_e4m3], [[8, 1, 1], :float8_e5m2]].map do |numbers, dtype, op|
            comm.all_reduce(buffer([numbers[rank]] * 20_001, dtype:), op: op || :sum, stream: @stream).tap { @stream.synchronize }.to_a.uniq
          end
        RUBY
      end

      it "queues more tensors than the ring has commands, and calls on new tensors, with one process waiting for each" do
        expect(crew.run(<<~RUBY)).to all(eq([[3], [6], [9]]))
          lists = Array.new(3) { |step| Array.new(150) { foreign([rank + step] * (1 + _1)) } }
          lists.each { comm.all_reduce_many(_1, stream: (@stream unless rank == 1)) }
          @stream.synchronize
          lists.map { values(_1).flatten.uniq }
        RUBY
      end
    end
  end

  it "stages them through the host unless UCX can do without the driver", Helpers::SERVED_MODES.first.metadata do
    skip "needs TCP" if SoftRoce.present?
    expect(crew_of(3, env: { "UCX_MEMTYPE_COPY_ENABLE" => nil }).run("comm.explain(:all_reduce, bytes: 4)[:ucx]"))
      .to all(include(gpu_direct: true, gpu_direct_on_streams: false))
  end
end
