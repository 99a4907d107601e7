# frozen_string_literal: true

machine = ENV.fetch("STAND_IN_PEERS").to_sym
gpus = C.gpu_count

# The link between each two GPUs, from the machines' manuals: a number of NVLinks, PCIe, or staged. xGMI counts as so many NVLinks.
links = {
  nvswitch: ->(*) { 18 },
  nvswitch_guest: ->(*) { 18 },
  cube_mesh: lambda do |one, other|
    count = %w[-1122000 1-210200 12-20010 212-0001 2000-112 02001-21 001012-2 0001212-][one][other].to_i
    count.zero? ? :host_staged : count
  end,
  two_sockets: ->(one, other) { one / 4 == other / 4 ? :pcie_p2p : :host_staged },
  geforces: ->(*) { :host_staged },
  broken: ->(*pair) { pair.sort == [0, 1] ? :pcie_p2p : :host_staged },
  wsl2: ->(*) { :host_staged },
  mi300x: ->(*) { 2 },
  mi210: ->(one, other) { one / 2 == other / 2 ? 2 : :host_staged },
  radeons: ->(*) { :host_staged }
}.fetch(machine)
transport = ->(*pair) { links.call(*pair).then { _1.is_a?(Integer) ? :nvlink : _1 } }
transports = [*0...gpus].permutation(2).map { transport.call(*_1) }.uniq

# Run by spec/stand_in_spec.rb, on each machine that has an NVML or an AMD SMI.
RSpec.describe "The machine #{machine}", mode: Helpers::Mode.new("every GPU", gpus) do
  let(:explain) { "comm.explain(:all_reduce, bytes: 1 << 28, algorithm: :direct)[:transports]" }

  def transports_of(comm) = comm.explain(:all_reduce, bytes: 1 << 28, algorithm: :direct)[:transports]

  it "explains the link of each pair" do
    pairs = [*0...gpus].combination(2)
    found = pairs.map { |pair| C::Communicator.open(gpu_ids: pair) { transports_of(_1) } }
    expect(found).to eq(pairs.map { [transport.call(*_1)] })
  end

  it "explains and shows the links of all" do
    comm = communicator(gpus)
    shown = comm.topology.paths.transform_values { _1.interconnect_type == :nvlink ? _1.bandwidth_gbps.to_i / 50 : _1.interconnect_type }
    expect(shown).to eq([*0...gpus].permutation(2).to_h { [_1, links.call(*_1)] })
    expect(transports_of(comm)).to match_array(transports)
  end

  %i[auto ring].each do |algorithm|
    context "with #{algorithm}" do
      let(:algorithm) { algorithm }

      include_examples "every collective", gpus
    end
  end

  it "copies a Buffer between any two GPUs, though another library has enabled all peer access" do
    expect(script_output(<<~RUBY)).to eq("[[5.0]]\n")
      %w[ffi ignis-collective #{ROOT}/spec/support/cuda].each { require _1 }
      pairs = [*0...Ignis::Collective.gpu_count].first(4).permutation(2).to_a
      pairs.each { |from, to| Cuda.on(from) { Cuda.call(:cuCtxEnablePeerAccess, Cuda.fetch(:cuDevicePrimaryCtxRetain, to), 0) rescue nil } }
      copy = -> { pairs.map { |from, to| Ignis::Collective::Buffer.zeros(1, device: to).copy_from(Cuda::Tensor.new([5], from)).to_a } }
      p (copy.call + Ignis::Collective::Communicator.open(gpu_ids: pairs.flatten.uniq) { copy.call }).uniq
    RUBY
  end

  { "all its GPUs" => nil, "one GPU" => "CUDA_VISIBLE_DEVICES", "one GPU, and NVML too," => "NVIDIA_VISIBLE_DEVICES" }.each do |sight, variable|
    it "explains the links and gets random calls right when each process sees #{sight} and uses one" do
      crew = crew_of(gpus) { { "LOCAL_RANK" => _1.to_s, **(variable ? { variable => _1.to_s } : {}) } }
      found = crew.run("@comm = C::Communicator.from_env(timeout: 30); 12.times { Trial.new(comm, _1 + #{sight.size * 12}).run }; #{explain}")
      # AMD SMI tells of a link only if it sees both ends.
      is_blind = StandIn::AMD_MACHINES.include?(machine.to_s) && variable == "NVIDIA_VISIBLE_DEVICES"
      expect(found).to all(match_array(is_blind ? [:host_staged] : transports))
    end
  end

  it "has each process's kernel reach the memory of just those GPUs that its own has peer access to" do
    crew = crew_of(gpus).tap { _1.run("@tensor = buffer([rank] * 65_536); comm.barrier") }
    launches = StandIn.logged { expect(crew.run("comm.all_reduce(@tensor, algorithm: :direct).to_a.uniq")).to all(eq([[*0...gpus].sum])) }
    reach = Array.new(gpus) { |gpu| "device=#{gpu} touched=#{[*0...gpus].select { _1 == gpu || transport.call(gpu, _1) != :host_staged }.join}" }
    expect(launches.grep(/\Alaunch kernel=slots/).map { _1[/device=.*/] }.uniq).to match_array(reach)
  end

  it "explains the link between two processes, for a pair of each kind" do
    pairs = [*0...gpus].permutation(2).to_a
    pairs = pairs.uniq { links.call(*_1) } unless machine == :broken
    found = crew_of(2).run(<<~RUBY)
      #{pairs}.map { |pair| C::Communicator.open(gpu_ids: [pair[rank]], rank:, world_size: 2) { @comm = _1; [#{explain}, roll_call] } }
    RUBY
    expect(found).to all(eq(pairs.map { [[transport.call(*_1)], 3] }))
  end

  it "stages everything under IGNIS_P2P=off" do
    comm = communicator(2, env: { "IGNIS_P2P" => "off" })
    launches = StandIn.logged { expect(values(comm.all_reduce(comm.buffers(rows(2, 9000))))).to all(eq(sum_of(rows(2, 9000)))) }
    expect([transports_of(comm), comm.topology.full_p2p_mesh?, launches.grep(/touched=\d\d/)]).to eq([[:host_staged], false, []])
    expect(crew_of(2, env: { "IGNIS_P2P" => "off" }).run("[#{explain}, roll_call]")).to all(eq([[:host_staged], 3]))
  end

  if machine == :broken
    it "enables only the peer access that works, and info shows no other" do
      expect(C::DeviceManager.new.enable_all_p2p_access!.select { |_, on| on }.keys).to eq([[0, 1], [1, 0]])
      expect(ruby(File.join(ROOT, "exe/ignis-collective"), "info").first).to match(/pcie_p2p +available between 1 pairs/)
    end

    it "refuses to map another process's memory over a link that fails" do
      crew = crew_of(2)
      shared = [1, 2, 3].map do |gpu|
        crew.try(<<~RUBY).first
          env = C::DistributedEnv.new(C::Communicator.open(gpu_ids: [rank * #{gpu}], rank:, world_size: 2))
          table = C::DistributedBuffer.new(1, env:, location: :gpu)
          table.local_shard.fill(rank + 1).then { env.barrier }
          table.view.slice(table.shard_size / 4, 1).to_a.tap { env.barrier }
        RUBY
      end
      expect(shared).to match([[2], *[have_raised("TransportError", /cannot address the memory of GPU-/)] * 2])
    end

    it "refuses to map it over a good link under IGNIS_P2P=off" do
      code = "C::DistributedBuffer.new(1, env: C::DistributedEnv.new(C::Communicator.open(gpu_ids: [rank], rank:, world_size: 2)))"
      expect(crew_of(2, env: { "IGNIS_P2P" => "off" }).try(code)).to all(have_raised("TransportError", /IGNIS_P2P is off/))
    end

    it "refuses an IPC handle over a link that fails" do
      link = "C::Transport::IPCTransport.new(src_device: 0, dst_device: 0).initialize!"
      handle, = crew_of(1).run("(@link = #{link}).export_handle(@kept = C::Buffer.from([4], device: 0))")
      import = ->(gpu) { C::Transport::IPCTransport.new(src_device: 0, dst_device: gpu).initialize!.import_handle(handle).to_a }
      expect(import[1]).to eq([4])
      expect { import[2] }.to raise_error(C::TransportError, /GPU 2 cannot address/)
    end
  end
end
