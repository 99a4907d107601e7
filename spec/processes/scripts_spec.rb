# frozen_string_literal: true

RSpec.describe "What scripts of several processes use" do
  describe "root_first and local_rank" do
    let(:crew) { crew_on([0, 0, 1, 1]) }

    it "has each machine's first process go first, however long it takes" do
      crew.run("reopen(timeout: 1); nil")
      places, times = crew.run("[comm.local_rank, comm.root_first { [now, (sleep 1.5 if rank.even?), now].values_at(0, 2) }]").transpose
      expect(places).to eq([0, 1, 0, 1])
      expect([times[1].first - times[0].last, times[3].first - times[2].last]).to all(be_positive)
    end

    it "raises the first process's error in the others, and goes on" do
      outcomes = crew.try("comm.root_first { rank.zero? ? raise(IOError, 'no download') : 1 }")
      expect(outcomes).to match([have_raised("IOError", /no download/), *[have_raised("MismatchError", /on rank 0: no download/)] * 3])
      expect(crew.run("comm.root_first { break rank }")).to eq([0, 1, 2, 3])
    end

    it "stops waiting when the first process dies", :kills do
      crew.run("roll_call")
      crew.start("comm.root_first { Process.kill(:KILL, $$) if rank.zero? }")
      expect(crew.outcomes(of: [1, 2, 3])).to all(have_raised("PeerLostError", /rank 0/))
    end

    it "counts within a communicator that split has made" do
      expect(crew.run("comm.split(color: rank.clamp(0, 1)).local_rank")).to eq([0, 0, 0, 1])
    end
  end

  describe "recv_tensor" do
    Helpers::PROCESS_MODES.each do |mode|
      context "with #{mode.name}", **mode.metadata do
        let(:crew) { standing_crew(3).tap { _1.run("roll_call") } }

        it "gives Buffers of the senders' sizes and dtypes, in order" do
          crew.run("sleep 0.05; [buffer([1, 2], dtype: :int16), buffer([]), buffer([0.5] * 70_000)].each { comm.send(_1, dest_rank: 2) }; nil",
                   on: [0])
          expect(crew.run(
                   "Array.new(3) { comm.recv_tensor(src_rank: 0) }.map { [_1.dtype, _1.size, _1.to_a.uniq, _1.device == comm.device] }", on: [2]
                 ))
            .to eq([[[:int16, 2, [1, 2], true], [:float32, 0, [], true], [:float32, 70_000, [0.5], true]]])
        end

        it "waits for the message of an exchange" do
          expect(crew.run(<<~RUBY, on: [1, 0]).map(&:uniq)).to eq([[7.0]] * 2)
            if rank == 1 then comm.recv_tensor(src_rank: 0).tap { comm.send(_1, dest_rank: 0) }.to_a
            else comm.exchange(buffer([7] * 9000), to: 1, into: buffer([0] * 9000), from: 1).to_a
            end
          RUBY
        end

        it "gives Torch tensors of the senders' shapes, also from a group", needs: :torch do
          expect(crew.run(<<~RUBY)).to all(eq([[[2, 3], :int64, [*0..5]], [[], :bfloat16, [1.0]], [[0, 4], :float32, []]]))
            require #{File.join(ROOT, "spec/rank/models").inspect}
            first, *rest = [Torch.arange(6).view([2, 3]), Torch.tensor(1.0).to(:bfloat16), Torch.zeros(0, 4)].map { _1.to(place) }
            comm.send(first, dest_rank: (rank + 1) % 3)
            comm.group { rest.each { comm.send(_1, dest_rank: (rank + 1) % 3) } }
            Array.new(3) { comm.recv_tensor(src_rank: (rank - 1) % 3) }.map { [_1.shape, _1.dtype, listed(_1.flatten)] }
          RUBY
        end

        it "raises if the sender has refused, or makes a collective", :bad_input do
          expect(crew.try("rank.zero? ? comm.send(:nothing.to_proc, dest_rank: 1) : comm.recv_tensor(src_rank: 0)", on: [0, 1]).last)
            .to have_raised("MismatchError", /refused/)
          expect(crew.try("rank == 1 ? comm.recv_tensor(src_rank: 0) : comm.barrier")).to all(have_raised("MismatchError", /message/))
          expect(crew.run("roll_call")).to all(eq(6))
        end
      end
    end

    it "works within one process, where it cannot wait" do
      comm = communicator(2)
      comm.send("abc".b, dest_rank: 1)
      expect { comm.recv_tensor(src_rank: 1) }.to raise_error(C::CommunicatorError, /Nothing has been sent/)
      expect(comm.recv_tensor(src_rank: 0, dst_rank: 1).to_binary).to eq("abc")
    end
  end
end
