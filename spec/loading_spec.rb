# frozen_string_literal: true

RSpec.describe "Loading" do
  classes = {
    "communicator" => "Communicator", "device_manager" => "DeviceManager", "transport_selector" => "TransportSelector",
    "topology" => "Topology", "array_ops" => "ArrayOps", "nv_array_adapter" => "NvArrayAdapter", "nvarray_adapter" => "NvArrayAdapter",
    "health_monitor" => "HealthMonitor", "communicator_healer" => "CommunicatorHealer",
    "algorithms/ring" => "Algorithms::Ring", "algorithms/tree" => "Algorithms::Tree",
    "algorithms/double_binary_tree" => "Algorithms::DoubleBinaryTree", "algorithms/reduction_ops" => "Algorithms::ReductionOps",
    "algorithms/topology_router" => "Algorithms::TopologyRouter", "algorithms/pipeliner" => "Algorithms::Pipeliner",
    "transport/base" => "Transport::Base", "transport/p2p_transport" => "Transport::P2PTransport",
    "transport/ipc_transport" => "Transport::IPCTransport", "transport/vmm_ipc_transport" => "Transport::VMMIPCTransport",
    "transport/host_staged_transport" => "Transport::HostStagedTransport"
  }.transform_keys { "nvruby/collective/#{_1}" }

  %w[ignis-collective ignis/collective nvruby/collective].to_h { [_1, "Buffer"] }.merge(classes).each do |path, name|
    it "works as #{path}, with no other gem and no warning" do
      source = "require '#{path}'; p Ignis::Collective::Communicator.open(host_ranks: 2, &:size), Ignis::Collective::#{name}"
      expect(ruby("-w", "--disable-gems", "-e", source, env: { "RUBYOPT" => nil }).first(2)).to eq(["2\nIgnis::Collective::#{name}\n", ""])
    end
  end

  it "starts no thread, loads no driver, and defines nothing else in Ignis, even after a call on host ranks" do
    expect(script_output(<<~RUBY)).to eq("[0, false, [:Collective]]\n")
      threads = Dir.children("/proc/self/task").size
      require "ignis-collective"
      Ignis::Collective::Communicator.open(host_ranks: 2) { |comm| comm.all_reduce(comm.buffers([[1], [2]])) }
      p [Dir.children("/proc/self/task").size - threads, File.read("/proc/self/maps").include?("libcuda"), Ignis.constants]
    RUBY
  end

  it "loads the original's algorithms only when one is named, and has them refuse a block" do
    expect(script_output(<<~RUBY)).to eq("0\nIgnis::Collective::Algorithms::Pipeliner.new takes no block, so that one would never run\n")
      require "ignis-collective"
      puts $LOADED_FEATURES.grep(%r{/original/algorithms}).size
      puts (Ignis::Collective::Algorithms::Pipeliner.new { nil } rescue $!.message)
    RUBY
  end

  it "reads no more of its files to make a communicator and a call" do
    expect(script_output(<<~RUBY)).to eq("[]\n")
      require "ignis-collective"
      loaded = $LOADED_FEATURES.dup
      Ignis::Collective::Communicator.open(host_ranks: 2) { |comm| comm.all_reduce(comm.buffers([[1], [2]])) }
      p $LOADED_FEATURES - loaded
    RUBY
  end

  { "Stream" => "C::Stream.new(device: :cpu).device",
    "Buffer" => "C::Buffer.from([1]).device",
    "Work" => "C::Communicator.open(host_ranks: 2) { _1.all_reduce(_1.buffers([[1], [2]]), async: true).value.first.device }" }
    .each do |name, use|
    it "lets two threads make the process's first #{name} at once, even if Ruby switches while one looks a class up", Helpers::MODES.first.metadata do
      expect(crew_of(1).run(<<~RUBY)).to eq([%i[cpu cpu]])
        TracePoint.new(:c_return) { sleep 0.05 if _1.method_id == :const_get }.enable
        Array.new(2) { Thread.new { #{use} } }.map(&:value)
      RUBY
    end
  end

  it "keeps its internals private" do
    expect(C.constants).to match_array(
      %i[ALGORITHMS Algorithms ArrayOps Autograd Buffer CaptureError Checkpoint CheckpointError Communicator CommunicatorError CommunicatorHealer
         DTYPES DataParallel DeviceError DeviceManager DistributedBuffer DistributedEnv Error Graph HealingError HealthMonitor MismatchError
         NvArrayAdapter PeerLostError Plan PlanError REDUCTION_OPS Sampler ShardedOptimizer Stream SyncBatchNorm TimeoutError Topology
         TopologyError Transport TransportError TransportSelector VERSION Work] + [:CLI]
    )
  end
end
