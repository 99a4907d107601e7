# frozen_string_literal: true

RSpec.describe Ignis::Collective::Communicator do
  describe "its life" do
    subject(:comm) { described_class.new(host_ranks: 3) }

    it "describes its ranks" do
      expect(comm).to have_attributes(rank: 0, world_size: 1, size: 3, local_ranks: [0, 1, 2], devices: [:cpu] * 3, device: :cpu,
                                      gpu_ids: [], to_s: "Communicator[3 host ranks, uninitialized]")
      expect(comm.initialize!.inspect).to eq("#<Ignis::Collective::Communicator host_ranks=3 rank=0/1 initialized=true>")
    end

    it "describes GPU ranks as the original did", gpus: 1 do
      ids = [0, 0]
      gpus = described_class.new(gpu_ids: ids)
      expect([gpus.gpu_ids, gpus.gpu_ids.frozen?, ids.frozen?, gpus.to_s]).to eq([ids, true, false, "Communicator[2 GPUs, uninitialized]"])
      expect(gpus.initialize!.inspect).to eq("#<Ignis::Collective::Communicator gpu_ids=[0, 0] rank=0/1 initialized=true>")
      expect([gpus.device_manager, gpus.transport_selector]).to all(be_ready)
      expect(gpus).to have_attributes(topology: be_a(C::Topology::Matrix), performance_summary: include(ring_order: [0]))
    end

    it "works only between initialize! and destroy!, as often as those are called" do
      tensors = comm.buffers([[1], [2], [3]])
      [[6], [18]].each do |sum|
        expect { comm.all_gather(tensors) }.to raise_error(C::CommunicatorError, "Communicator not initialized. Call initialize! first.")
        expect(comm.initialize!.initialize!).to be(comm).and be_ready
        expect(values(comm.all_reduce(tensors))).to all(eq(sum))
        2.times { comm.destroy! }
        expect { comm.barrier }.to raise_error(C::CommunicatorError)
      end
    end

    it "is destroyed after open's block, even one that raises" do
      opened = nil
      expect(described_class.open(host_ranks: 2, &:size)).to eq(2)
      expect { described_class.open(host_ranks: 2) { |given| (opened = given) && raise(IOError) } }.to raise_error(IOError)
      expect(opened).not_to be_ready
    end

    it "raises in a forked child, where a new one works, threads and all" do
      large = -> { Array.new(3) { C::Buffer.empty(1 << 20).fill(1) } }
      comm.initialize!.all_reduce(large.call)
      expect(in_child { comm.barrier }).to match(/CommunicatorError.*forked/)
      expect(in_child { comm.tap(&:destroy!).initialize!.all_reduce(large.call).last.slice(0, 1).to_a }).to eq("[3.0]")
    end
  end

  describe "its arguments", :bad_input do
    {
      { gpu_ids: [] } => "gpu_ids cannot be empty", {} => /either gpu_ids: .* or host_ranks:/,
      { gpu_ids: [0], host_ranks: 1 } => /either/, { host_ranks: 1025 } => /from 1 to 1024, got 1025/,
      { gpu_ids: [0] * 1025 } => /from 1 to 1024, got 1025/, { gpu_ids: ["0"] } => /Give an Array/,
      { host_ranks: 1, timeout: 0 } => /timeout must be/, { host_ranks: 1, rank: 1 } => /rank must be/,
      { host_ranks: 1, world_size: 2 } => /needs master:/
    }.each do |options, message|
      it "refuses #{options.inspect[0, 50]}" do
        with_env("MASTER_ADDR" => nil) { expect { described_class.new(**options) }.to raise_error(ArgumentError, message) }
      end
    end

    it "says which GPU ids are valid, or why none is" do
      message = C.gpu_count.zero? ? /\AInvalid GPU IDs: \[77\]\. .*no GPU: .+host_ranks:/ : "Invalid GPU IDs: [77]. Valid range: 0-#{C.gpu_count - 1}"
      expect { described_class.new(gpu_ids: [77]) }.to raise_error(ArgumentError, message)
    end

    it "refuses a misspelt setting" do
      { "IGNIS_ISOLATE" => "stream", "IGNIS_TILE_BYTES" => "100", "IGNIS_KERNELS" => "old" }.each do |name, value|
        expect { communicator(1, env: { name => value }) }.to raise_error(ArgumentError, /#{name} is "#{value}"/)
      end
    end
  end

  describe ".from_env" do
    it "is a world of one with no launcher" do
      expect(described_class.from_env(device: :cpu)).to have_attributes(ready?: true, size: 1, device: :cpu)
      expect(described_class.from_env.device).to eq(C.gpu_count.zero? ? :cpu : 0)
    end
  end

  describe "one rank" do
    let(:comm) { communicator(1) }
    let(:tensor) { C::Buffer.from([1, 2]).freeze }

    it "returns its input where the original did" do
      tensors = [tensor]
      expect(comm.reduce_scatter(tensors)).to be(tensors)
      expect([comm.broadcast(tensor), comm.all_gather(tensors)]).to eq([[tensor], [tensors]])
    end

    it "takes a bare tensor, and then drops the outer Array" do
      out = C::Buffer.zeros(2)
      expect([comm.reduce_scatter(tensor), comm.all_gather(tensor), comm.all_reduce(out)]).to eq([tensor, [tensor], out])
      expect([comm.all_gather(tensor, into: out), comm.reduce(out), comm.all_reduce_many([out])]).to eq([out, out, [out]])
      expect(values([out, comm.gather(tensor), comm.all_to_all([tensor])])).to eq([[1, 2], [[1, 2]], [[1, 2]]])
    end
  end

  it "is still Ruby's send for a method's name" do
    comm = communicator(2)
    expect([comm.send(:size), comm.send("size"), comm.send(:explain, :reduce, bytes: 4)[:algorithm]]).to eq([2, 2, :direct])
  end

  it "gives each rank its shard" do
    comm = communicator(4)
    expect([10, 5, 0].map { |count| comm.local_ranks.map { comm.shard_range(count, _1) } })
      .to eq([[[0, 3], [3, 3], [6, 3], [9, 1]], [[0, 2], [2, 2], [4, 1], [5, 0]], [[0, 0]] * 4])
  end

  Helpers::MODES.first(5).zip(%i[host_memory host_staged device_memory p2p host_staged]).each do |mode, transport|
    it "explains a call on #{mode.name}", mode.metadata do
      comm = communicator(4)
      small, large = [1 << 10, 1 << 28].map { |bytes| comm.explain(:all_reduce, bytes:) }
      expect(large).to match(algorithm: :direct, transports: [transport], predicted_us: be > 10 * small[:predicted_us])
      expect(%i[all_gather all_to_all].map { comm.explain(_1, bytes: 64, algorithm: :tree)[:algorithm] }).to eq(%i[tree direct])
    end
  end
end
