# frozen_string_literal: true

require "etc"

RSpec.describe "Threads and interrupts" do
  Helpers::MODES.each do |mode|
    it "lets threads share a communicator on #{mode.name}", mode.metadata do
      comm = communicator(3)
      threads = Helpers::ALGORITHMS.map.with_index do |algorithm, index|
        Thread.new do
          tensors = comm.devices.map { |device| C::Buffer.empty(200_000, dtype: :int32, device:).fill(index + 1) }
          12.times { comm.all_reduce(tensors, algorithm:) }
          values(tensors).flatten.uniq
        end
      end
      expect(threads.map(&:value)).to eq((1..4).map { [_1 * (3**12)] })
    end
  end

  context "with a long call on host ranks", :slow do
    let(:comm) { communicator(2) }
    let(:count) { 96 << 20 }
    let(:tensors) { Array.new(2) { C::Buffer.empty(count, dtype: :float8_e5m2).fill(1) } }

    # Runs the block in this thread while another is inside the call, which is repeated until then.
    def during_call(tensors, **options)
      stop = !comm.ready?
      caller = Thread.new { comm.all_reduce(tensors, op: :max, **options) until stop }
      caller.report_on_exception = false
      Thread.pass until caller.status != "run"
      yield caller
      stop = true
      caller
    end

    it "releases the GVL, and keeps a String from being changed meanwhile" do
      strings = tensors.map(&:to_binary)
      during_call(strings, dtype: :float8_e5m2) { expect { strings.first.clear }.to raise_error(RuntimeError, /locked/) }.join
      expect(strings.first.clear).to be_empty
    end

    it "finishes on memory that another thread frees" do
      caller = during_call(tensors) { [tensors.first.free, C.release_memory, sleep(0.2)] }
      expect { caller.join(60) && comm.all_reduce(tensors) }.to raise_error(ArgumentError, /freed/)
      expect(tensors.last.slice(count - 1, 1).to_a).to eq([1])
    end

    it "gives another thread its turn, however busy the first" do
      stop = false
      small = comm.buffers([[1], [2]])
      large = Array.new(2) { C::Buffer.zeros(1 << 20) }
      busy = Array.new(2) { Thread.new { comm.all_reduce(large) until stop } }
      sleep 0.01
      expect(values(Timeout.timeout(10) { comm.all_reduce(small) })).to eq([[3], [3]])
    ensure
      stop = true
      busy&.each(&:join)
    end

    it "tells a trap handler that it cannot wait for a call" do
      message = nil
      before = trap("USR1") do
        comm.barrier
      rescue C::CommunicatorError => e
        message = e.message
      end
      during_call(tensors) { Process.kill("USR1", Process.pid) && sleep(0.01) }.join
      expect(message).to match(/trap handler/)
    ensure
      trap("USR1", before)
    end

    it "goes on after a trapped signal" do
      trapped = 0
      before = trap("USR1") { trapped += 1 }
      signaller = tensors && Thread.new { 5.times { Process.kill("USR1", Process.pid) && sleep(0.001) } }
      comm.all_reduce(tensors)
      signaller.join
      expect([trapped.positive?, tensors.last.to_binary.squeeze]).to eq([true, "\x40".b])
    ensure
      trap("USR1", before)
    end

    it "stops for Thread#kill, and is then unusable until it is initialized again" do
      huge = Array.new(2) { C::Buffer.empty(1280 << 20, dtype: :float8_e5m2) }
      during_call(huge, &:kill).join
      expect { comm.barrier }.to raise_error(C::CommunicatorError, /interrupted/)
      expect(comm).not_to be_ready
      expect(comm.initialize!.barrier).to be_nil
    ensure
      huge&.each(&:free)
    end
  end

  Helpers::MODES.reject(&:isolate).first(2).each do |mode|
    it "keeps memory flat over a million calls on #{mode.name}", mode.metadata.merge(slow: true) do
      comm = communicator(2)
      stream = C::Stream.new(device: comm.device)
      # More sets than the communicator remembers, so that every call is prepared afresh.
      sets = Array.new(10) { comm.buffers([[0], [0]]) }
      resident = lambda do |calls|
        calls.times { |call| comm.all_reduce(sets[call % 10], stream: (stream unless (call % 100).zero?)) }
        GC.start
        File.read("/proc/self/statm").split[1].to_i * Etc.sysconf(Etc::SC_PAGESIZE)
      end
      before = resident.call(20_000)
      expect(resident.call(1_000_000) - before).to be < 4 << 20
    end
  end
end
