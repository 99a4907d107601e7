# frozen_string_literal: true

RSpec.describe "Loading" do
  paths = %w[communicator device_manager transport_selector topology].map { "nvruby/collective/#{_1}" }

  (%w[ignis-collective ignis/collective nvruby/collective] + paths).each do |path|
    it "works as #{path}, with no other gem and no warning" do
      source = "require '#{path}'; p Ignis::Collective::Communicator.open(host_ranks: 2, &:size)"
      expect(ruby("-w", "--disable-gems", "-e", source, env: { "RUBYOPT" => nil }).first(2)).to eq(["2\n", ""])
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

  it "keeps its internals private" do
    expect(C.constants).to match_array(
      %i[ALGORITHMS Buffer CaptureError Communicator CommunicatorError DTYPES DataParallel DeviceError DeviceManager DistributedBuffer
         DistributedEnv Error Graph MismatchError PeerLostError Plan PlanError REDUCTION_OPS Sampler Stream TimeoutError Topology TopologyError
         TransportError TransportSelector VERSION Work] + [:CLI]
    )
  end
end
