# frozen_string_literal: true

RSpec.describe "The verifier", :bad_input do
  # Yields each of two ranks, its channel, the other, and both ranks' scratch.
  def pair(collective = :all_reduce, **options)
    Gallery.mesh(collective, 2, scratch: 2, **options) { |me, (link), spaces, program| yield me, link, link.peer, spaces, program }
  end

  def meet(link, **options) = link.signal(**options) || link.wait(**options)

  def sum_and_put(rank, link, **options)
    link.reduce(rank.input[rank.id], [link.peer.input[rank.id]], **options)
    link.put(link.peer.input[rank.id], rank.input[rank.id], **options)
  end

  def fenced(**options)
    pair(**options) do |me, link, *rest|
      meet(link)
      yield me, link, *rest
      meet(link)
    end
  end

  # Matches an error with these texts in order. A Symbol stands for the line of this file that has it as a comment.
  def reject(*parts)
    lines = File.readlines(__FILE__)
    parts = parts.map { |part| part.is_a?(Symbol) ? "#{__FILE__}:#{lines.index { _1.end_with?("# #{part}\n") } + 1}" : part }
    raise_error(C::PlanError, Regexp.new(parts.map { Regexp.escape(_1) }.join(".*"), Regexp::MULTILINE))
  end

  it "says which chunk lacks which rank's input" do
    expect { fenced { |me, link| link.reduce(me.input[me.id], [link.peer.input[me.id]]) } }
      .to reject("rank 1's input[0] lacks the input of rank 0. No step writes it")
    expect { pair(:all_gather) { |me| me.copy(me.output[0], me.input) } } # misplaced
      .to reject("rank 1's output[0] lacks the input of rank 0", "data of rank 1's input[0] instead", :misplaced)
  end

  it "says which chunk doubles which rank's input" do
    twice = ->(me, link) { 2.times { link.reduce(me.input[me.id], [link.peer.input[me.id]]) } } # doubling
    expect { fenced { |me, link| twice.call(me, link) } }.to reject("doubles the input of rank", :doubling)
    expect { fenced { |me| me.reduce(me.input[0], me.input[1]) } }.to reject("folds rank", "input[0] with rank", "input[1]")
  end

  it "gives the cycle of a deadlock" do
    expect do
      pair do |_, link|
        link.wait # waiting
        link.signal # signalling
      end
    end.to reject("deadlocks, in this cycle", :waiting, "rank 0", :signalling, "rank 1", :waiting, "rank 1", :signalling, "rank 0")
  end

  it "finds deadlocks at barriers, semaphores and packets, and waits that nothing answers" do
    expect { pair { |me| me.semaphore.acquire } }.to reject("deadlocks: nothing releases the acquire", :unanswered) # unanswered
    expect { pair { |me| me.semaphore.then { _1.acquire || me.barrier([0, 1]) || _1.release(tb: 1) } } }.to reject("cycle", "barrier")
    expect { pair { |me, _, _, all| me.unpack_packets(me.input, all[me.id]) } }.to reject("deadlocks", "packets in unwritten scratch")
    expect { pair { |me, link, peer, all| me.unpack_packets(me.input, all[me.id]) || link.put_packets(all[peer.id], me.input) } }
      .to reject("cycle", "unpack_packets", "put_packets")
  end

  it "gives both steps of a race between ranks" do
    expect do
      fenced do |me, link, peer, all|
        link.put(all[peer.id], me.input) # putting
        me.reduce(me.input, [all[me.id]]) # reading
      end
    end.to reject("A race on rank 1's scratch[0]", :reading, "reads it", :putting, "writes it")
  end

  it "finds races between thread blocks and within groups" do
    expect { fenced { |me, link| sum_and_put(me, link, tb: 1) } }.to reject("A race")
    expect { fenced { |me, link| me.barrier([0, 1]) || sum_and_put(me, link, tb_group: [0, 1]) } }.to reject("A race", "tb 1")
    expect { fenced(chunks: 4) { |me| me.copy(me.input[1..2], me.input[0..1]) } }.to reject("A race", "overlap")
  end

  it "follows the slices of groups of different sizes" do
    plan = lambda do |between|
      fenced do |me, link, peer|
        me.barrier(0..2) || link.reduce(me.input[me.id], peer.input[me.id], tb_group: [0, 1]) || (me.barrier(0..2) if between)
        link.put(peer.input[me.id], me.input[me.id], tb_group: [0, 1, 2]) || me.barrier(0..2)
      end
    end
    expect(plan.call(true)).to be_a(C::Plan)
    expect { plan.call(false) }.to reject("A race", "reduce", "put")
  end

  it "rejects a read of unwritten scratch" do
    expect { pair { |me, _, _, all| me.reduce(me.input, [all[me.id]]) } }.to reject("unwritten scratch", :unwritten, "scratch[0]") # unwritten
  end

  it "rejects a plan that touches a tensor outside its rank's call" do
    expect { pair { |me, link| sum_and_put(me, link) || meet(link) } }.to reject("A race", "before rank 1 has made the call")
    expect { pair { |me, link| meet(link) || sum_and_put(me, link) } }.to reject("A race", "after rank", "next call")
  end

  it "rejects scratch that the next call may overwrite, unless it is double" do
    steps = ->(me, link, peer, all, _) { link.put(all[peer.id], me.input) || meet(link) || me.reduce(me.input, [all[me.id]]) }
    expect { pair(&steps) }.to reject("between one call and the next", "the put", "the reduce")
    expect(pair(double_scratch: true, &steps)).to be_a(C::Plan)
  end

  it "rejects counts that would carry over into the next call" do
    expect { pair { |me, link| meet(link) || sum_and_put(me, link) || meet(link) || link.signal } }.to reject("Nothing waits for the signal")
    expect { fenced { |me, link| sum_and_put(me, link) || me.semaphore(1).acquire } }.to reject("A later call deadlocks")
  end

  it "counts on a shared semaphore only for what every schedule gives" do
    plan = lambda do |early|
      fenced do |me, link|
        done = me.semaphore
        me.barrier([0, 1]) || sum_and_put(me, link, tb: 1) || done.release(tb: 1) || done.release(tb: 2)
        done.acquire || (early ? meet(link) : done.acquire)
        [1].each { done.acquire(tb: 3) } if early
      end
    end
    expect(plan.call(false)).to be_a(C::Plan)
    expect { plan.call(true) }.to reject("A race")
  end

  it "rejects thread blocks that could starve each other" do
    take_turns = ->(lock) { [0, 1].each { |tb| lock.acquire(tb:) || lock.release(tb:) } }
    expect { fenced { |me, link| sum_and_put(me, link) || take_turns.call(me.semaphore(1)) } }.to reject("may deadlock", "races with")
  end

  it "holds a pipeline to what its turns mean" do
    expect { pair { |me, link, _, _, all| link.signal || all.pipeline { link.wait || sum_and_put(me, link) } || meet(link) } }.to reject("deadlock")
    expect { pair { |me, link, _, _, all| all.pipeline(unit: 64 << me.id) { meet(link) } } }.to reject("different units")
    expect { pair { |*, all| all.pipeline { all.pipeline { nil } } } }.to reject("inside another")
  end

  it "keeps packets and plain data apart" do
    expect { pair { |me, link, peer, all| link.put_packets(all[peer.id], me.input) || me.reduce(me.input, all[me.id]) } }.to reject("as plain data")
    expect { pair { |me, link, peer, all| 2.times { link.put_packets(all[peer.id], me.input) } } }.to reject("A race", "chunk of its own")
    expect { pair { |me, link, peer| link.put_packets(peer.input, me.input) } }.to reject("Packets go only to scratch")
  end

  it "rejects a write to an input that the caller keeps" do
    expect { pair(:reduce_scatter) { |me| me.copy(me.input[0], me.input[1]) } }.to reject("input[0] must stay unchanged")
    expect { pair(:reduce, chunks: 2) { |me| me.copy(me.input[0], me.input[1]) } }.to reject("rank 1's input[0] must stay unchanged")
  end

  it "rejects anything out of range, at its line" do
    [2, -1, 1..2, 1...1, 0.5, nil, "a".."b"].each { |index| expect { pair { |me| me.input[index] } }.to reject(:index, "out of range") } # index
    expect { pair { |me| me.scratch(1)[1] } }.to reject("out of range for rank 0's scratch[2]")
    expect { pair { |me| me.channel(2) } }.to reject("Rank 2 is out of range")
    expect { pair { |_, link| link.signal(tb: -1) } }.to reject("tb: is out of range")
    [{ ranks: 0 }, { ranks: 65 }, { ranks: 2**70 }, { chunks: 0 }, { instances: 0 }, { root: 2 }, { ranks: "2" }].each do |options|
      expect { C::Plan.define(:broadcast, ranks: 2, **options) { nil } }.to reject(:header, "out of range") # header
    end
  end

  it "names other mistakes" do
    kept = nil
    {
      "destination comes first" => -> { pair { |me, link, peer| link.put(me.input, peer.input) } },
      "equally long" => -> { pair { |me, _, _, all| me.copy(all[me.id][0], me.input) } },
      "either tb: or tb_group:" => -> { pair { |me| me.copy(me.input[0], me.input[1], tb: 0, tb_group: [1]) } },
      "different thread blocks" => -> { pair { |me| me.barrier([1, 1]) } },
      "data_sync:" => -> { pair { |_, link| (kept = link).wait(data_sync: :later) } },
      "one of all_reduce" => -> { C::Plan.define(:gather, ranks: 2) { nil } },
      "multiple of 2" => -> { pair(:all_to_all, chunks: 3) { nil } },
      "is finished" => -> { fenced { |me, link| sum_and_put(me, kept = link) } && kept.signal }
    }.each { |text, mistake| expect(&mistake).to reject(text) }
  end

  it "says whether all ranks fold in the same order" do
    expect([Gallery.pipelined(3), Gallery.pipelined(2), *Gallery.examples(4)].map(&:same_order?)).to eq([false] + ([true] * 6))
  end

  it "pairs the channels of a ring of two, whose neighbours are one rank" do
    expect([Plans.ring(2), Plans.ring(64)].map(&:steps)).to eq([2 * 6, 64 * 63 * 6])
  end
end
