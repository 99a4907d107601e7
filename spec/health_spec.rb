# frozen_string_literal: true

RSpec.describe Ignis::Collective::HealthMonitor do
  context "with figures that the spec makes up" do
    let(:figures) { { celsius: 40, slowdown: 90, memory: [50 << 30, 80 << 30], ecc: [3, 0], xids: [] } }
    let(:monitor) { described_class.new([0, 1], interval: 0.01) }

    before do
      allow(C.const_get(:Native)).to receive(:check_gpu_ids)
      allow(C.const_get(:Native)).to receive(:gpu_health) do |gpu|
        raise C::DeviceError, "GPU 1 has fallen off the bus" if gpu == 1 && figures[:lost]

        gpu.zero? ? [30, nil, [1, 1], nil, nil] : figures.values_at(:celsius, :slowdown, :memory, :ecc, :xids)
      end
    end

    after { monitor.stop! }

    def status_after(**changes) = figures.update(changes).then { monitor.check!.fetch(1).status }

    { { celsius: 79 } => [:healthy], { celsius: 80 } => [:warning, "hot"], { celsius: 90 } => [:critical, "too hot"],
      { memory: [4, 100] } => [:warning, "nearly out of memory"], { ecc: [0, 1] } => [:critical, "uncorrected ECC errors"],
      { xids: [[79, 1]] } => [:critical, "Xid 79"], { xids: [[31, 1]] } => [:warning, "Xid 31"],
      { lost: true } => [:critical, "GPU 1 has fallen off the bus"] }.each do |changes, (status, *problems)|
      it "takes #{changes} as #{status}" do
        expect([status_after(**changes), monitor.readings[1].problems, monitor.status(0)]).to eq([status, problems, :healthy])
      end
    end

    it "forgets an Xid error that was a program's own" do
      expect([1, 1, 2].map { status_after(xids: [[13, _1]]) }).to eq(%i[warning healthy warning])
    end

    it "fails a GPU after three critical readings in a row, and calls back once for each change" do
      calls = []
      monitor.on_change { |gpu, before, now| calls << [gpu, before, now.status] }.on_failure { calls << [:failure, _1] }
      monitor.on_recovery { calls << [:recovery, _1] }
      unhealthy = [95, 95, 40, 95, 95, 95, 95, 85].map { status_after(celsius: _1).then { monitor.unhealthy_devices } }
      expect(unhealthy).to eq([[1], [1], [], [1], [1], [1], [1], []])
      expect(calls).to eq([[1, :healthy, :critical], [1, :critical, :healthy], [1, :healthy, :critical], [1, :critical, :failed],
                           [:failure, 1], [1, :failed, :warning], [:recovery, 1]])
    end

    it "watches from a thread until it is stopped, and outlives a callback that raises" do
      failures = Queue.new
      monitor.on_failure { raise "careless" }.on_failure { failures << _1 }.start!
      expect { figures.update(lost: true).then { expect(Timeout.timeout(10) { failures.pop }).to eq(1) } }.to output(/careless/).to_stderr
      expect([monitor.running?, monitor.stop!.running?]).to eq([true, false])
    end

    it "puts a reading into words" do
      expect(monitor.readings[1].to_s).to eq("healthy, 40 C, 51200 of 81920 MiB free, new ECC errors: 3 corrected, 0 uncorrected, Xid errors: 0")
    end

    it "names what it cannot use", :bad_input do
      expect { described_class.new([0], interval: 0) }.to raise_error(ArgumentError, /interval/)
      expect { monitor.status(2) }.to raise_error(ArgumentError, /GPU 2 is not one of \[0, 1\]/)
      expect { monitor.on_failure }.to raise_error(ArgumentError, /needs a block/)
    end
  end

  it "reads what nvidia-smi reads, and info shows it", :real_gpu, gpus: 1 do
    reading = described_class.new([0]).check!.fetch(0)
    celsius, mebibytes = `nvidia-smi -i 0 --query-gpu=temperature.gpu,memory.total --format=csv,noheader,nounits`.split(",").map(&:to_i)
    expect(reading).to have_attributes(temperature: be_within(10).of(celsius), memory_total: be_within(1 << 20).of(mebibytes << 20))
    expect(Object.new.extend(Command).run("info")[1]).to match(/^Health\n  GPU 0: \w+.*, \d+ C, \d+ of #{reading.memory_total >> 20} MiB free/)
  end
end
