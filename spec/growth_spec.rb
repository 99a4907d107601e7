# frozen_string_literal: true

RSpec.describe "A long-running program" do
  let(:peak_mebibytes) { 'File.read("/proc/self/status")[/VmHWM:\s+(\d+)/, 1].to_i / 1024' }

  it "does not pile up the Buffers that it drops", :slow do
    expect(script_output(<<~RUBY).to_i).to be_between(1, 300)
      require "ignis-collective"
      C = Ignis::Collective
      C::Communicator.open(host_ranks: 1) { |comm| 3000.times { comm.all_reduce(C::Buffer.zeros(250_000)) } }
      print #{peak_mebibytes}
    RUBY
  end

  { cpu: {}, 0 => { gpus: 1, real_gpu: true } }.each do |device, metadata|
    it "does not pile up the Torch results that it drops on device #{device}", metadata.merge(needs: :torch, slow: true) do
      comm = C::Communicator.open(**(device == :cpu ? { host_ranks: 2 } : { gpu_ids: [0, 0] }))
      tensors = Array.new(2) { Torch.ones(1 << 24, device: device == :cpu ? "cpu" : "cuda") }
      alive = ObjectSpace::WeakMap.new
      most = Array.new(40) { comm.all_gather(tensors).flatten.each { alive[_1] = true }.then { alive.keys.size } }.max
      # A result has 64 MiB, and there are 160.
      expect(most).to be_between(4, 32)
    ensure
      comm&.destroy!
    end
  end

  it "keeps no thread of a communicator that it has destroyed" do
    expect(script_output(<<~RUBY).to_i).to be < 3
      require "ignis-collective"
      use = -> { Ignis::Collective::Communicator.open(host_ranks: 2) { _1.all_reduce(_1.buffers([[1], [2]]), async: true).wait } }
      before = use.call && Dir.children("/proc/self/task").size
      50.times { use.call }
      print Dir.children("/proc/self/task").size - before
    RUBY
  end
end
