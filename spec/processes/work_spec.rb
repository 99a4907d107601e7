# frozen_string_literal: true

RSpec.describe C::Work do
  [*Helpers::MODES, Helpers::A_GPU_EACH].each do |mode|
    context "with #{mode.name}", mode.metadata do
      it "gives each call's own value in one process, in order" do
        comm = communicator(2)
        tensors = comm.buffers([[1, 2], [3, 4]])
        works = [comm.all_reduce(tensors, async: true), comm.all_gather(tensors, async: true), comm.barrier(async: true),
                 comm.reduce(tensors, root: 1, async: true, stream: C::Stream.new(device: comm.device))]
        expect(works.reverse.map(&:wait)).to all(be_a(described_class).and(be_done))
        expect(works.map(&:value)).to match([be(tensors), be(works[1].value), nil, be(tensors[1])])
        expect([values(works[1].value), tensors[1].to_a]).to eq([[[[4, 6]] * 2] * 2, [8, 12]])
      end

      it "returns before the other processes call, and goes on through an interrupted wait" do
        crew = standing_crew(3).tap { _1.run("roll_call") }
        expect(crew.run(<<~RUBY, on: [0])).to eq([[false, "Timeout::Error", true]])
          @works = [comm.all_reduce(buffer([1]), async: true), comm.all_gather(buffer([0]), async: true)]
          [@works.first.done?, outcome { Timeout.timeout(0.05) { @works.last.wait } }.name, comm.ready?]
        RUBY
        crew.run("roll_call; comm.all_gather(buffer([rank] * rank)); nil", on: [1, 2])
        expect(crew.run("values(@works.map(&:value))", on: [0])).to eq([[[6], [[0], [1], [2, 2]]]])
      end
    end
  end

  [*Helpers::GPU_MODES.first(3), Helpers::A_GPU_EACH, Helpers::HOST_MODES[2]].each do |mode|
    context "with #{mode.name}", mode.metadata do
      it "comes after what the default stream had when it was made, and not after what follows", needs: :ffi do
        crew = crew_of(2).tap { _1.run("require 'ffi'; require #{File.join(ROOT, "spec/support/cuda").inspect}") }
        expect(crew.run(<<~RUBY)).to all(eq([[3.0], [7.0]]))
          tensors = Array.new(2) { Cuda::Tensor.new([0] * 5000, comm.device) }.each { comm.all_reduce(_1) }
          fill = ->(tensor, value) { Cuda.on(comm.device) { Cuda.call(:cuMemsetD32Async, tensor.data_ptr, [value].pack("f").unpack1("L"), 5000, 0) } }
          Cuda.holding(0, comm.device) do |release|
            works = tensors.map.with_index { |tensor, index| fill.call(tensor, (2 * index) + rank + 1).then { comm.all_reduce(tensor, async: true) } }
            Cuda.holding(0, comm.device) { release.call && Timeout.timeout(10) { works.each(&:wait) } }
          end
          tensors.map { _1.to_a.uniq }
        RUBY
      end
    end
  end

  it "makes progress while no Ruby thread can run", needs: :ffi do
    crew = crew_of(2).tap { _1.run("roll_call") }
    crew.start(<<~RUBY, on: [0])
      libc = Module.new.extend(FFI::Library).tap { _1.ffi_lib("c") && _1.attach_function(:sleep, [:uint], :uint) }
      comm.all_reduce([1].pack("f") * 500_000, async: true)
      libc.sleep(60) # FFI keeps the GVL
    RUBY
    expect(crew.run("comm.all_reduce(buffer([2] * 500_000)).to_a.uniq", on: [1])).to eq([[3]])
  end

  it "keeps the tensors of a dropped handle alive, locked and in place" do
    crew = crew_of(2).tap { _1.run("roll_call") }
    expect(crew.run(<<~RUBY, on: [0])).to eq([["RuntimeError"]])
      comm.all_reduce(@kept = [1].pack("f") * 3, async: true)
      20.times { comm.all_reduce_many([[1].pack("f") * 9000, buffer([1] * 9000).tap { @last = _1 }], async: true) }
      @last.free
      GC.start
      GC.compact
      @junk = Array.new(40) { ["\\0" * 36_000, buffer([0] * 9000)] }
      [outcome { @kept << "more" }.name]
    RUBY
    expect(crew.run(<<~RUBY, on: [1])).to eq([[[3], [3]]])
      [comm.all_reduce(buffer([2] * 3)).to_a.uniq, Array.new(20) { values(comm.all_reduce_many(Array.new(2) { buffer([2] * 9000) })) }.flatten.uniq]
    RUBY
    expect(crew.run("comm.barrier; @kept && [(@kept << '').unpack('f*'), @junk.flatten.flat_map { C::Buffer.wrap(_1).to_a.uniq }.uniq]"))
      .to eq([[[3, 3, 3], [0]], nil])
  end

  it "raises a later failure from wait, from value and from the next call" do
    crew = crew_of(2).tap { _1.run("roll_call") }
    crew.run("@work = comm.all_reduce(buffer([1]), async: true); nil", on: [0])
    crew.signal("KILL", 1)
    expect(%w[@work.wait @work.value roll_call].flat_map { crew.try(_1, on: [0]) }).to all(have_raised("PeerLostError", ranks: [1]))
  end

  it "raises an error once, though a later Work that was never waited for has failed with it" do
    expect(crew_of(2).run(<<~RUBY)).to all(match([have_raised("MismatchError"), [[2], [4]], [[4], [8]]]))
      Array.new(3) do |step|
        works = [1, 2].map { comm.all_reduce(buffer([step * _1] * (step.zero? ? 1 + rank : 1)), async: true) }
        outcome { values(works.map(&:value)) }
      end
    RUBY
  end

  it "keeps a process that has dropped a failed Work in a shrink, and raises its error in all afterwards" do
    expect(crew_of(2).run(<<~RUBY)).to all(match([have_raised("MismatchError", /earlier asynchronous/), 3]))
      work = comm.all_reduce(buffer([0] * (1 + rank)), async: true)
      outcome { work.wait } if rank.zero?
      @comm = comm.shrink
      [outcome { roll_call }, roll_call]
    RUBY
  end

  it "keeps such a process in a heal!" do
    expect(crew_of(2).run(<<~RUBY)).to all(eq([true, 3]))
      work = comm.all_reduce(buffer([0] * (1 + rank)), async: true)
      outcome { work.wait } if rank.zero?
      [C::CommunicatorHealer.new(comm).heal!, roll_call]
    RUBY
  end

  it "lets destroy! cancel a receive whose sender has left first" do
    crew = crew_of(2).tap { _1.run("@work = comm.recv(buffer([0]), src_rank: 0, async: true) if rank == 1; roll_call") }
    crew.run("comm.destroy!; nil", on: [0])
    expect(crew.run("sleep 0.01 until @work.done?; [comm.destroy!, outcome { @work.wait }].last.name", on: [1])).to eq(["PeerLostError"])
  end

  it "lets a process exit with a call that can never end", needs: :ffi do
    crew = crew_of(2).tap { _1.run("roll_call") }
    crew.start("comm.all_reduce(FFI::MemoryPointer.new(1 << 20), async: true); exit", on: [0])
    expect(crew.status_of(0)).to be_success
    expect(crew.try("roll_call", on: [1])).to all(have_raised("PeerLostError", ranks: [0]))
  end

  it "refuses bad input at once, and cannot be made by hand or used in a forked child", :bad_input do
    comm = communicator(2)
    expect { comm.all_reduce(comm.buffers([[1], [1, 2]]), async: true) }.to raise_error(ArgumentError, /Unequal sizes/)
    expect { described_class.new }.to raise_error(NoMethodError)
    work = comm.barrier(async: true)
    expect(in_child { work.wait }).to match(/CommunicatorError.*forked child/)
  end
end
