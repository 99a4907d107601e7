# frozen_string_literal: true

RSpec.describe Ignis::Collective::CommunicatorHealer do
  context "with one process" do
    let(:comm) { communicator(4, reproducible: true) }
    let(:healer) { described_class.new(comm) }

    def head_count = values(comm.all_reduce(comm.devices.map { C::Buffer.from([1], device: _1) })).flatten

    it "rebuilds the communicator in place without a rank, and takes it back" do
      expect([head_count, healer.heal!([1, 3]), head_count]).to eq([[4] * 4, true, [2] * 2])
      expect(healer.health_summary).to eq(active_devices: [0, 2], failed_devices: [1, 3], world_size: 2, degraded: true, heal_count: 1, ready: true)
      expect([healer.recover!(3), head_count, healer.recover!(3), healer.active_devices]).to eq([true, [3] * 3, false, [0, 2, 3]])
      expect(healer.heal_history.map { _1.values_at(:action, :devices, :status) }).to eq([[:heal, [1, 3], :success], [:recover, [3], :success]])
    end

    it "calls back around a change, and ends the graphs that it knows of" do
      calls = []
      kept, ended = %i[kept ended].map { |name| Object.new.tap { _1.define_singleton_method(:invalidate!) { calls << name } } }
      [kept, ended].each { healer.register_cuda_graph(_1) }.then { healer.unregister_cuda_graph(kept) }
      healer.on_pre_heal { calls << [_1, comm.size] }.on_post_heal { |ids, status| calls << [ids, status, comm.size] }.heal!([2])
      expect(calls).to eq([[[2], 4], :ended, [[2], :success, 3]])
    end

    it "leaves the communicator as it was if it cannot heal", :bad_input do
      expect { healer.heal!([0, 1, 2, 3]) }.to raise_error(C::HealingError, /No device would be left/)
      expect { healer.heal!([4]) }.to raise_error(ArgumentError, /4 is not one of/)
      expect { healer.heal!(C::DeviceError.new) }.to raise_error(ArgumentError, /DeviceError names no ranks/)
      expect { healer.recover!(0, timeout: nil) }.to raise_error(ArgumentError, /timeout: must be/)
      expect([head_count, healer.degraded?, healer.heal_count]).to eq([[4] * 4, false, 0])
    end

    it "makes an aborted communicator work again", gpus: 1, mode: Helpers::MODES[2] do
      head_count.then { comm.abort! }
      expect([healer.heal!, head_count]).to eq([true, [4] * 4])
    end
  end

  Helpers::PROCESS_MODES.values_at(0, 2, 6, -1).each do |mode|
    context "with processes on #{mode.name}", **mode.metadata do
      let(:crew) { crew_of(4).tap { _1.run("@healer = C::CommunicatorHealer.new(comm); roll_call") } }

      it "goes on without one that was killed", :kills do
        crew.signal("KILL", 0)
        expect(crew.run("begin; roll_call; rescue C::PeerLostError => e; @healer.heal!(e); end; [roll_call, comm.rank, @healer.failed_devices]",
                        on: [1, 2, 3])).to eq([[9, 0, [0]], [9, 1, [0]], [9, 2, [0]]])
      end

      it "refuses to drop all, and knows a rank by its first number" do
        expect(crew.try("@healer.heal!([0, 1, 2, 3])")).to all(have_raised("HealingError", /No process would be left/))
        expect(crew.run("[@healer.heal!([0]), @healer.heal!([1]), @healer.heal!([1]), @healer.failed_devices]"))
          .to eq([[false, false, false, [0, 1]], [true, false, false, [0, 1]], *[[true, true, true, [0, 1]]] * 2])
        expect(crew.run("roll_call", on: [2, 3])).to eq([7, 7])
      end

      [[2, 3], [3, 2], [0, 2], *([[2, 0]] unless mode.per_host)].each do |ranks|
        it "takes back #{ranks.join(" and then ")}" do
          expect(crew.run("@healer.heal!(#{ranks}); @healer.failed_devices")).to all(eq(ranks.sort))
          expect(crew.run("#{ranks}.each { @healer.recover!(_1) }; [roll_call, comm.rank, @healer.degraded?]"))
            .to eq(crew.everyone.map { [10, _1, false] })
        end
      end

      it "waits for a return longer than the communicator's timeout" do
        expect(crew_of(3).run(<<~RUBY)).to all(eq([true, 6]))
          healer = C::CommunicatorHealer.new(@comm = open_communicator(timeout: #{mode.gpus.zero? ? 2 : 6}))
          sleep(comm.timeout + 0.5) unless healer.heal!([2])
          [healer.recover!(2, timeout: 30), roll_call]
        RUBY
      end

      [0, 2].each do |rank|
        it "sends process #{rank} away, and takes it back in its old place" do
          others = crew.everyone - [rank]
          expect(crew.run("@healer.heal!([#{rank}])")).to eq(crew.everyone.map { _1 != rank })
          expect(crew.run("[roll_call, @healer.recover!(#{rank}, timeout: 0.2), roll_call]", on: others)).to all(eq([9 - rank, false, 9 - rank]))
          expect(crew.run("[@healer.recover!(#{rank}), roll_call, comm.rank, @healer.degraded?]")).to eq(crew.everyone.map { [true, 10, _1, false] })
        end
      end
    end
  end
end
