# frozen_string_literal: true

RSpec.describe "The ways in which Ruby programs call" do
  describe "with a block" do
    it "yields from from_env, and destroys the communicator afterwards" do
      comm, sum = C::Communicator.from_env(device: :cpu) { [_1, _1.all_reduce_value(4)] }
      expect([sum, comm.ready?]).to eq([4, false])
    end

    it "is refused where the block would never run", :bad_input do
      comm = communicator(1)
      tensor = C::Buffer.from([1])
      calls = [[C::Communicator, :new, { host_ranks: 1 }], [C::Buffer, :zeros, 4], [C::Sampler, :new, 10, { comm: }], [tensor, :fill, 0],
               [comm, :initialize!], [comm, :all_reduce, tensor], [comm, :barrier], [comm, :all_gather_object, 1], [comm, :split, { color: 0 }],
               [comm, :shrink], [tensor, :free], [comm.barrier(async: true), :wait], [C, :memory_usage], [C::Plan, :load, "plan.json"]]
      calls.each do |receiver, name, *arguments|
        options = arguments.last.is_a?(Hash) ? arguments.pop : {}
        expect { receiver.public_send(name, *arguments, **options) { nil } }.to raise_error(ArgumentError, /#{name} takes no block/)
      end
      expect([tensor.to_a, comm.ready?]).to eq([[1], true])
    end

    it "is refused on every process, so that their calls stay paired" do
      crew = crew_of(2)
      expect(crew.try("rank.zero? ? comm.all_reduce(buffer([1])) { nil } : roll_call"))
        .to match([have_raised("ArgumentError", /takes no block/), have_raised("MismatchError", /takes no block/)])
      expect(crew.run("roll_call")).to eq([3, 3])
    end
  end

  it "works from a trap handler, also as the first use of each method" do
    expect(script_output(<<~RUBY)).to eq("[1, [2], 3, [4.0], 4, true]")
      require "ignis-collective"
      C = Ignis::Collective
      comm = C::Communicator.open(host_ranks: 1)
      results = nil
      trap("USR1") do
        results = [comm.broadcast_object(1), comm.all_gather_object(2), comm.all_reduce_value(3),
                   comm.all_reduce(C::Buffer.from([4]), async: true).value.to_a, C::Plan.builtin(:all_reduce, :ring, ranks: 4).ranks,
                   C::CommunicatorHealer.new(comm).heal!]
      end
      Process.kill("USR1", Process.pid)
      sleep 0.01 until results
      print results.inspect
    RUBY
  end

  describe "with a device's name" do
    it "takes the host's" do
      expect(["cpu", :cpu, "cpu:0"].map { C::Buffer.zeros(1, device: _1).to(_1).device }).to all(eq(:cpu))
      expect(C::Communicator.from_env(device: "cpu", &:device)).to eq(:cpu)
    end

    it "takes a GPU's", gpus: 1 do
      names = ["cuda:0", "cuda", :cuda]
      expect(names.map { [C::Buffer.zeros(1, device: _1).device, C::Stream.new(device: _1).device] }).to all(eq([0, 0]))
      expect(names.map { C::Communicator.from_env(device: _1, &:device) }).to all(eq(0))
      expect(C::Communicator.open(gpu_ids: names) { [_1.gpu_ids, _1.device_manager.synchronize!("cuda:0")] }).to eq([[0, 0, 0], nil])
    end

    it "takes a Torch::Device", needs: :torch do
      expect(C::Communicator.from_env(device: Torch.device("cpu"), &:device)).to eq(:cpu)
    end

    it "says what is wrong with another", :bad_input do
      expect { C::Communicator.from_env(device: "cuda:77") }.to raise_error(ArgumentError, /Invalid GPU IDs: \[77\]/)
      expect { C::Buffer.zeros(1, device: "tpu") }.to raise_error(ArgumentError, /tpu/)
    end
  end
end
