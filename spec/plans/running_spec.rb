# frozen_string_literal: true

require_relative "../rank/plan_trial"

RSpec.describe "Running a plan" do
  Helpers::MODES.each do |mode|
    context "with #{mode.name}", mode.metadata do
      [2, 4, 5].each do |ranks|
        it "gets random calls right on #{ranks} ranks, in tiny tiles", memcheck: ranks == 4 do
          comm = communicator(ranks, env: { "IGNIS_TILE_BYTES" => mode.gpus.zero? ? "128" : "1024" })
          expect { (mode.gpus.zero? ? 200 : 80).times { |seed| PlanTrial.new(comm, seed).run } }.not_to raise_error
        end
      end

      it "lets one thread block of a rank signal another" do
        plan = C::Plan.define(:all_gather, ranks: 1, chunks: 1) do |program|
          me = program.ranks.first
          scratch = me.scratch(1)
          link = me.channel(me)
          me.copy(scratch, me.input, tb: 0)
          link.signal(tb: 0)
          link.wait(tb: 1)
          me.copy(me.output, scratch, tb: 1)
        end
        comm = communicator(1)
        expect(comm.all_gather(comm.buffers([[1, 2]]), into: comm.buffers([[0, 0]]), algorithm: plan).first.to_a).to eq([1, 2])
      end

      it "gets large random calls right" do
        comm = communicator(4)
        expect { 40.times { |seed| PlanTrial.new(comm, seed, largest: largest_for_plans(2_000_000)).run } }.not_to raise_error
      end

      Reference::DTYPES.each do |dtype|
        it "gives the reference's bits for #{dtype} under every op, with packets and without" do
          random = Random.new(Reference.bits(dtype))
          binaries = Array.new(3) { Reference.pack(Reference.codes(dtype, random).drop(1), dtype) }
          comm = communicator(3)
          ops = Reference::OPS - (Reference::FLOATS.key?(dtype) ? [] : [:avg])
          ops.product([Plans.all_pairs_packets(3), C::Plan.builtin(:all_reduce, :direct, ranks: 3)]).each do |op, algorithm|
            tensors = binaries.zip(comm.devices).map { |binary, device| C::Buffer.from_binary(binary, dtype:, device:) }
            expected = Reference.exact(Reference.reduce(binaries.map { Reference.unpack(_1, dtype) }, dtype, op))
            expect(comm.all_reduce(tensors, op:, algorithm:).map { Reference.exact(Reference.unpack(_1.to_binary, dtype)) }).to all(eq(expected))
          end
        end
      end

      it "rounds narrow floats after each of a plan's folds, also beside tensors that let folds fuse" do
        comm = communicator(3)
        lists = [comm.buffers([[256], [1], [1]], dtype: :bfloat16), comm.buffers([[256], [1], [1]])].transpose
        expect(values(comm.all_reduce_many(lists, algorithm: Gallery.grouped(3)))).to all(eq([[256], [258]]))
        expect(values(comm.all_reduce(comm.buffers([[256], [1], [1]], dtype: :bfloat16), algorithm: Plans.all_pairs(3)))).to all(eq([258]))
      end

      it "divides and scales once" do
        comm = communicator(4)
        Gallery.plans(:all_reduce, 4).each do |algorithm|
          tensors = comm.all_reduce(comm.buffers(rows(4, 1001)), op: :avg, scale: 8, algorithm:)
          expect(values(tensors)).to all(eq(sum_of(rows(4, 1001)).map { 2 * _1 }))
        end
      end

      it "keeps hundreds of queued calls of changing sizes apart" do
        comm = communicator(4)
        stream = C::Stream.new(device: comm.device)
        lists = Array.new(240) { |call| comm.buffers(rows(4, [3, 5000, 257][call % 3]).map { |row| row.map { _1 + call } }) }
        sums = lists.map { sum_of(values(_1)) }
        plans = Gallery.plans(:all_reduce, 4).select { _1.name.match?(/packets|shots|pipelined/) }
        lists.each_with_index { |tensors, call| comm.all_reduce(tensors, algorithm: plans[call / 20 % 3], stream:) }
        expect(stream.synchronize && lists.map { values(_1).uniq }).to eq(sums.map { [_1] })
      end

      it "runs more plans than it keeps" do
        comm = communicator(2)
        plans = Array.new(70) { C::Plan.parse(Plans.all_pairs_packets(2).to_json.sub('"instances":1', "\"instances\":#{_1 + 1}")) }
        sums = (plans * 2).map { |algorithm| values(comm.all_reduce(comm.buffers([[1, 2], [3, 4]]), algorithm:)) }
        expect(sums).to all(eq([[4, 6]] * 2))
      end

      it "runs on 64 ranks" do
        comm = communicator(64)
        [Plans.ring(64), Plans.all_pairs_packets(64), Plans.two_level(64, 8)].each do |algorithm|
          expect(values(comm.all_reduce(comm.buffers(rows(64, 300)), algorithm:))).to all(eq(sum_of(rows(64, 300))))
        end
      end
    end
  end

  Helpers::GPU_MODES.reject { _1.isolate == "contexts" }.each do |mode|
    it "replays plans with packets in a graph, with #{mode.name}", :nvidia, **mode.metadata do
      comm = communicator(4)
      stream = C::Stream.new(device: 0)
      tensors = comm.buffers(rows(4, 5001))
      graph = stream.capture { [Plans.all_pairs_packets(4), Gallery.two_shot(4)].each { comm.all_reduce(tensors, algorithm: _1, stream:) } }
      3.times { graph.replay }
      expect(stream.synchronize && values(tensors)).to all(eq(sum_of(rows(4, 5001)).map { _1 * (4**5) }))
    end
  end

  it "names the rank whose packets do not come", Helpers::MODES[3].metadata do
    comm = communicator(3, timeout: 1)
    algorithm = Plans.all_pairs_packets(3)
    tensors = comm.all_reduce(comm.buffers(rows(3, 10)), algorithm:)
    streams = Array.new(3) { C::Stream.new(device: 0) }
    Cuda.holding(streams[2].handle) do
      work = comm.all_reduce(tensors, algorithm:, stream: streams, async: true)
      eventually(within: 30) { work.done? }
    end
    expect { streams[0].synchronize }.to raise_error(C::TimeoutError) { |error| expect(error.ranks).to eq([2]) }
    expect { comm.all_reduce(tensors) }.to raise_error(C::TimeoutError)
  end

  it "runs a plan that sends a rank's own chunk back to it through scratch that is reused" do
    algorithm = C::Plan.define(:all_to_all, ranks: 2) do |program|
      one, other = program.ranks
      there, back, relay = one.channel(other), other.channel(one), one.scratch(1) # rubocop:disable Style/ParallelAssignment
      [-> { one.copy(one.output[0], one.input[0]) || there.put(other.output[0], one.input[1]) || back.put(relay, other.input[0]) },
       -> { one.copy(one.output[1], relay) || there.get(relay, other.input[1]) }, -> { back.get(other.output[1], relay) }, -> {}]
        .each { |phase| Gallery.meet([there, back]) && phase.call }
    end
    comm = communicator(2)
    expect(values(comm.all_to_all([comm.buffers([[1], [2]]), comm.buffers([[3], [4]])], algorithm:))).to eq([[[1], [3]], [[2], [4]]])
  end

  it "runs on a lone rank" do
    comm = communicator(1)
    results = %i[all_gather reduce_scatter].map { comm.public_send(_1, comm.buffers([[7]]), algorithm: C::Plan.builtin(_1, :ring, ranks: 1)) }
    expect(values(results)).to eq([[[[7]]], [[7]]])
  end

  it "explains a plan by its own traffic" do
    comm = communicator(4)
    plan, ring, direct = [Plans.ring(4), :ring, :direct].map { comm.explain(:all_reduce, bytes: 1 << 24, algorithm: _1) }
    expect(plan).to eq(**ring, algorithm: Plans.ring(4)).and satisfy { _1[:predicted_us] > direct[:predicted_us] }
  end

  it "refuses a plan for another call or number of ranks, and an integer average, and changes nothing", :bad_input do
    comm = communicator(3)
    tensors = comm.buffers(rows(3, 6), dtype: :int32)
    expect { comm.all_reduce(tensors, algorithm: Plans.ring(4)) }.to raise_error(C::PlanError, /for 4 ranks, but the communicator has 3/)
    calls = [[:reduce, tensors], [:gather, tensors], [:all_gather, tensors], [:barrier]].product([Gallery.swapped(3)])
    calls.each { |call, algorithm| expect { comm.public_send(*call, algorithm:) }.to raise_error(C::PlanError, /for all_to_all.*#{call.first}/) }
    expect { comm.all_reduce(tensors, op: :avg, algorithm: Plans.ring(3)) }.to raise_error(ArgumentError, /:auto/)
    expect { comm.all_reduce(tensors, algorithm: C::Plan.allocate) }.to raise_error(ArgumentError, /Invalid algorithm/)
    expect(values(comm.all_reduce(tensors, algorithm: Plans.ring(3)))).to all(eq(sum_of(rows(3, 6))))
  end
end
