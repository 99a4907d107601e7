# frozen_string_literal: true

# Run by spec/stand_in_spec.rb, on a machine with multicast.
RSpec.describe "What reaches the driver under algorithm: :multicast", mode: Helpers::A_GPU_EACH do
  include Command

  let(:folder) { Dir.mktmpdir }
  let(:tuning) { File.join(folder, "tuning.json") }
  let(:explain) { "comm.explain(:all_reduce, bytes: 4, algorithm: :multicast)" }

  after { FileUtils.rm_r(folder) }

  # How often each kernel has run in the code's second run. A launch is logged as it ends.
  def kernels(crew, code)
    crew.run("#{code}; comm.barrier")
    StandIn.logged { crew.run("#{code}; comm.barrier") }.filter_map { _1[/\Alaunch kernel=(\w+)/, 1] }.tally
  end

  def tensors(count) = "@a ||= comm.devices.map { foreign([1] * #{count}, device: _1) }"

  { "one process" => [1, 4], "a process a GPU" => [4, 1] }.each do |layout, (processes, ranks)|
    context "with #{layout}" do
      define_method(:opened) do |**env|
        crew_of(processes, env: env.transform_keys(&:to_s)).tap { _1.run("@comm = open_communicator(#{ranks}); nil") }
      end

      it "launches once a GPU for each collective, and shares one object that is released at the end" do
        crew = opened
        calls = ["all_reduce(@a", "reduce_scatter(@a", "all_gather(@a", "broadcast!(@a, root: 1", "reduce(@a, root: 2"]
        code = [tensors(5000), *calls.map { "comm.#{_1}, algorithm: :multicast)" }].join("; ")
        log = StandIn.logged do
          expect(kernels(crew, code)).to eq("multicast" => 4 * 5)
          crew.run("comm.destroy!; nil")
        end
        expect(log.grep(/\Amulticast/).tally).to eq("multicast created" => 1, "multicast released" => processes)
      end

      it "makes no object under :auto" do
        expect(StandIn.logged { opened.run("#{tensors(300_000)}; comm.all_reduce(@a); nil") }.grep(/multicast/)).to eq([])
      end

      between = processes > 1 ? ["cuMemExportToShareableHandle 0", "cuMemImportFromShareableHandle 3"] : []
      ["cuMulticastCreate 0", *between, "cuMulticastAddDevice 2", "cuMulticastBindMem 1", "cuMemMap 0", "cuMemSetAccess 3", "add 2"].each do |fault|
        it "falls back in all ranks, and tries no more, after the fault #{fault}" do
          crew = opened(STAND_IN_MULTICAST_FAULT: fault)
          sums = "[9000, 70].map { |count| values(comm.all_reduce(comm.devices.map { foreign([1] * count, device: _1) }, algorithm: :multicast)) }"
          log = StandIn.logged { expect(crew.run("#{sums}.flatten.uniq")).to all(eq([4])) }
          function, gpu = fault.split
          cause = function == "add" ? /in a test, the switch gave GPU 0 a sum of/ : /#{"on rank #{gpu}: " if processes > 1}#{function} failed/
          expect(crew.run(explain).uniq).to match([include(algorithm: :direct, no_multicast: cause)])
          expect(log.count("multicast created")).to be <= 1
        end
      end

      it "is taken by :auto only at the sizes where tune has found it the fastest" do
        status, out, = run("tune all_reduce #{processes > 1 ? "--processes 4 " : ""}-g 4 -b 4K -e 16K -n 1 -w 0 -o #{tuning}")
        expect([status, out]).to match([0, /multicast +winner/])
        saved = JSON.parse(File.read(tuning))
        expect(saved["entries"][0]["winners"]).to all(include("us" => include("multicast" => be_positive)))
        saved["entries"][0]["winners"].zip(%w[direct multicast]) { |winner, name| winner["algorithm"] = name }
        File.write(tuning, JSON.generate(saved))

        crew = opened(IGNIS_TUNING: tuning)
        expect(crew.run("[4096, 16_384].map { comm.explain(:all_reduce, bytes: _1)[:algorithm] }")).to all(eq(%i[direct multicast]))
        long = "@long ||= comm.devices.map { C::Buffer.empty(1 << 20, device: _1) }"
        calls = ["#{tensors(1024)}; comm.all_reduce(@a)", "#{long}; comm.all_reduce(@long)", "comm.all_reduce(@long, op: :max)"]
        expect(calls.map { kernels(crew, _1).fetch("multicast", 0) }).to eq([0, 4, 0])
      end
    end
  end

  it "is timed by bench also in graphs, and refused there if it would fall back" do
    line = "bench all_reduce -b 1K -e 1K -g 2 -n 2 -G 2 --algorithm multicast"
    log = StandIn.logged { expect(run(line).first).to eq(0) }
    expect(log.grep(/kernel=multicast/).size).to be > 7 * 2 * 2
    expect(run("#{line} -o prod").values_at(0, 2)).to match([2, /cannot be timed, because the switch has no :prod/])
  end

  it "raises in the others if a process dies in the set-up" do
    crew = crew_of(3, env: { "STAND_IN_MULTICAST_FAULT" => "exit 1" })
    crew.start("comm.all_reduce(buffer([1]), algorithm: :multicast)")
    expect(crew.outcomes(of: [0, 2])).to all(have_raised("PeerLostError", /rank 1/))
  end

  it "times out in one process if a GPU is held up, and the others' launches end" do
    comm = communicator(2, timeout: 2)
    tensors = comm.buffers(rows(2, 100))
    comm.all_reduce(tensors, algorithm: :multicast)
    streams = comm.gpu_ids.map { C::Stream.new(device: _1) }
    Cuda.holding(streams.last.handle, streams.last.device) do
      comm.all_reduce(tensors, algorithm: :multicast, stream: streams)
      expect { streams.first.synchronize }.to raise_error(C::TimeoutError, /ranks \[1\]/)
    end
  end
end
