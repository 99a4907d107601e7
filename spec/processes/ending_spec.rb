# frozen_string_literal: true

RSpec.describe "Calls that are still pending" do
  [Helpers::MODES.first, Helpers::HOST_MODES.first].each do |mode|
    context "with #{mode.name}", mode.metadata do
      let(:crew) { crew_of(2).tap { _1.run("roll_call") } }
      let(:dropped_work) { "comm.all_reduce(buffer([1] * (4 + rank)), async: true)" }

      it "raise from the next call on every rank if nothing has waited for them, and leave the calls paired" do
        expect(crew.try("#{dropped_work}; roll_call")).to all(have_raised("MismatchError", /earlier asynchronous call/))
        expect(crew.run("roll_call")).to eq([3, 3])
      end

      it "raise from the next call on every rank if only one has waited" do
        expect(crew.try("work = #{dropped_work}; outcome { work.wait } if rank.zero?; roll_call")).to all(have_raised("MismatchError"))
        expect(crew.run("roll_call")).to eq([3, 3])
      end

      it "raise from destroy! if no call follows, and only once" do
        expect(crew.try("#{dropped_work}; comm.destroy!")).to all(have_raised("MismatchError", /earlier asynchronous call/))
        expect(crew.run("comm.destroy!")).to eq([nil, nil])
      end

      it "do not raise again once wait has" do
        expect(crew.run("[outcome { #{dropped_work}.wait }.name, roll_call, comm.destroy!]")).to all(eq(["MismatchError", 3, nil]))
      end

      it "do not hold up destroy! if they are receives" do
        crew.start("comm.barrier", on: [1])
        start = Crew.now
        expect(crew.try("work = comm.recv(buffer([0]), src_rank: 1, async: true); comm.destroy!; work.wait", on: [0]))
          .to all(have_raised("CommunicatorError", /cancelled/, time: be < start + 5))
        expect(crew.outcomes(of: [1])).to all(have_raised("PeerLostError", ranks: [0], time: be < start + 5))
      end

      it "do not hold up destroy! if they are another thread's receives" do
        code = "thread = waiting(Thread.new { outcome { comm.recv(buffer([0]), src_rank: 1) } }); comm.destroy!; thread.value"
        expect(crew.try(code, on: [0])).to all(have_raised("CommunicatorError", /cancelled/))
      end

      ["comm.barrier(async: true)", "comm.exchange(buffer([0]), to: 1, into: buffer([0]), from: 1, async: true)",
       "waiting(Thread.new { comm.recv(buffer([0]), src_rank: 1) })"].each do |pending|
        it "lose no message at an exit after #{pending}" do
          crew.start("comm.send(C::Buffer.zeros(1 << 20, dtype: :int32).fill(42), dest_rank: 1); #{pending}; exit", on: [0])
          expect(crew.status_of(0)).to be_success
          expect(crew.run("distinct(C::Buffer.zeros(1 << 20, dtype: :int32).tap { comm.recv(_1, src_rank: 0) })", on: [1])).to eq([[42]])
          expect(crew.try("comm.barrier", on: [1])).to all(have_raised("PeerLostError", ranks: [0]))
        end
      end

      it "are named as the cause if the process exits before they end" do
        crew.start("comm.barrier(async: true); exit", on: [0])
        expect(crew.status_of(0)).to be_success
        expect(crew.try("comm.barrier", on: [1])).to all(have_raised("PeerLostError", /has ended with a call unfinished/, ranks: [0]))
      end

      %w[false true].each do |async|
        it "lose no message at exit that was sent with async: #{async}" do
          crew.start("comm.recv(buffer([0]), src_rank: 1, async: true); comm.send(buffer([42]), dest_rank: 1, async: #{async}); exit", on: [0])
          expect(crew.run("sleep 1; buffer([0]).tap { comm.recv(_1, src_rank: 0) }.to_a", on: [1])).to eq([[42]])
          expect(crew.status_of(0)).to be_success
        end
      end
    end
  end

  it "may be very many, and end in order" do
    expect(crew_of(2).run(<<~RUBY).first).to eq((0...15_000).to_a)
      tensors = Array.new(15_000) { [rank.zero? ? -1 : _1].pack("l") }
      works = tensors.map { comm.recv(_1, src_rank: 1, async: true) } if rank.zero?
      comm.barrier
      rank.zero? ? works.last.wait : tensors.each { comm.send(_1, dest_rank: 0) }
      tensors.join.unpack("l*")
    RUBY
  end
end
