# frozen_string_literal: true

require_relative "rank/group_trial"

RSpec.describe "A group in one process" do
  Helpers::MODES.each do |mode|
    context "with #{mode.name}", mode.metadata.merge(needs: :ffi) do
      [1, 3].each do |ranks|
        it "gets random calls right on #{ranks} ranks" do
          comm = communicator(ranks)
          expect { (mode.gpus.zero? ? 150 : 25).times { |seed| GroupTrial.new(comm, seed).run } }.not_to raise_error
        end
      end
    end
  end

  it "can be captured in a graph", :nvidia, **Helpers::GPU_MODES.first.metadata do
    comm = communicator(2)
    sums, copies = [[[1], [2]], [[5], [0]]].map { comm.buffers(_1) }
    stream = C::Stream.new(device: comm.device)
    graph = stream.capture { comm.group { comm.all_reduce(sums, stream:) && comm.broadcast!(copies, stream:) } }
    2.times { graph.replay }.then { stream.synchronize }
    expect(values([sums, copies])).to eq([[[6], [6]], [[5], [5]]])
  end

  it "refuses a capture within it, which would stay empty", :nvidia, **Helpers::GPU_MODES.first.metadata do
    comm = communicator(2)
    tensors = comm.buffers([[1], [2]])
    stream = C::Stream.new(device: comm.device)
    expect { comm.group { stream.capture { comm.all_reduce(tensors, stream:) } } }.to raise_error(C::CaptureError, /whole group/)
  end

  context "with two host ranks" do
    let(:comm) { communicator(2) }
    let(:tensors) { comm.buffers([[1], [2]]) }

    it "makes its calls at its end, and returns its block's value" do
      during = comm.group { comm.group { comm.all_reduce(tensors) }.then { values(_1) } }
      expect([during, values(tensors), comm.group { 7 }]).to eq([[[1], [2]], [[3], [3]], 7])
    end

    it "lets a receive come before its send" do
      received = comm.group { comm.recv(tensors[1], src_rank: 0, dst_rank: 1).tap { comm.send(tensors[0], dest_rank: 1) } }
      expect(received).to be(tensors[1]).and have_attributes(to_a: [1])
    end

    it "keeps the tensors that a call was given, though their Array changes" do
      list = tensors.dup
      comm.group { comm.all_reduce(list).clear }
      expect(values(tensors)).to eq([[3], [3]])
    end

    it "leaves the calls of other threads and of trap handlers out" do
      others = Array.new(2) { comm.buffers([[1], [2]]) }
      handled = Queue.new
      previous = trap("USR1") { handled << values(comm.all_reduce(others[1])) }
      seen = comm.group { [Thread.new { values(comm.all_reduce(others[0])) }.value, Process.kill("USR1", Process.pid) && handled.pop] }
      expect(seen).to all(eq([[3], [3]]))
    ensure
      trap("USR1", previous)
    end

    it "refuses what cannot wait or run side by side, and makes none of its calls", :bad_input do
      other, longer = [[[1], [2]], [[1], [2, 3]]].map { comm.buffers(_1) }
      { -> { comm.barrier } => /barrier cannot be in a group/, -> { comm.all_reduce_value(1) } => /plain values/,
        -> { comm.split(color: 0) } => /split cannot/, -> { comm.all_gather(other) } => /all_gather without into: cannot/,
        -> { comm.all_reduce(other, async: true) } => /no async:/, -> { comm.all_reduce(other, algorithm: :ring) } => /no algorithm:/,
        -> { comm.all_reduce(other, stream: C::Stream.new(device: :cpu)) } => /same stream:/,
        -> { comm.all_reduce(longer) } => /Call 2 of the group, all_reduce: Unequal sizes/,
        -> { comm.send(tensors[0], dest_rank: 1) } => /Call 2 of the group, send: It shares memory/,
        -> { comm.all_gather(other, into: longer).then { comm.send(other[0], dest_rank: 1) } } => /Unequal sizes/ }.each do |call, message|
        expect { comm.group { comm.all_reduce(tensors) && call.call } }.to raise_error(ArgumentError, message)
      end
      expect { comm.recv(other[1], src_rank: 0, dst_rank: 1) }.to raise_error(C::CommunicatorError, /Nothing has been sent/)
      expect(values(comm.all_reduce(tensors))).to eq([[3], [3]])
    end

    it "changes nothing if a receive has no send" do
      expect { comm.group { comm.all_reduce(tensors) && comm.recv(+"abcd", src_rank: 1) } }.to raise_error(C::CommunicatorError, /Nothing/)
      expect(values(tensors)).to eq([[1], [2]])
    end

    # Slow ones run without the type checker, whose own code the interrupts would hit.
    it "is over wherever an interrupt lands", :slow do
      own = comm
      given = tensors
      (1..).each do |at|
        events = 0
        trace = TracePoint.new(:line, :c_return, :return, :b_return) { |_| raise IOError if (events += 1) == at }
        trace.enable(target_thread: Thread.current) { own.group { own.all_reduce(given, op: :max) } }
        break expect(at).to be > 50
      rescue IOError
        expect(values(comm.all_reduce(comm.buffers([[1], [2]])))).to eq([[3], [3]])
      end
    end

    it "raises if its block is left early, or missing", :bad_input do
      expect { comm.group { break comm.all_reduce(tensors) } }.to raise_error(C::CommunicatorError, /left by break/)
      expect { comm.group }.to raise_error(ArgumentError, /needs a block/)
      expect(values(comm.all_reduce(tensors))).to eq([[3], [3]])
    end
  end
end
