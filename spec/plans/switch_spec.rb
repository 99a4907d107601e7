# frozen_string_literal: true

require_relative "../rank/plan_trial"

RSpec.describe "MSCCL++'s switch plans" do
  def parse(file) = C::Plan.parse(JSON.generate(file))

  # Yields the last rank's entry and the ops of its first thread block, to be changed before the plan is read.
  def changed(file)
    gpu = file[:gpus].last
    yield gpu, gpu[:threadblocks].first[:ops]
    parse(file)
  end

  def moves_of(plan, rank)
    JSON.parse(plan.to_json)["blocks"].select { _1["rank"] == rank }.flat_map { _1["steps"] }.select { _1["op"] == "move" }
  end

  Helpers::MODES.each do |mode|
    it "gets random calls right with #{mode.name}", mode.metadata do
      comm = communicator(4, env: { "IGNIS_TILE_BYTES" => "1024" })
      plans = SwitchPlans.all.map { parse(_1) }
      expect { (plans * 4).each_with_index { |plan, seed| PlanTrial.new(comm, seed).by(plan).run } }.not_to raise_error
    end
  end

  [Helpers::MODES.first, Helpers::HOST_MODES[1], Helpers::A_GPU_EACH].each do |mode|
    it "gets random calls right between processes, with #{mode.name}", mode.metadata do
      expect(crew_of(4).run(<<~RUBY)).to all(eq(24))
        plans = #{SwitchPlans.all.map { JSON.generate(_1) }}.map { C::Plan.parse(_1) }
        (plans * 4).each_with_index { |plan, seed| PlanTrial.new(comm, seed).by(plan).run }.size
      RUBY
    end
  end

  it "folds all ranks in one step, which rounds once, on any number of ranks" do
    [1, 3, 64].each do |ranks|
      comm = communicator(ranks)
      tensors = comm.buffers(Array.new(ranks) { [_1.zero? ? 256 : 1] * 200 }, dtype: :bfloat16)
      # From 256 on, bfloat16 has only even numbers.
      expect(values(comm.all_reduce(tensors, algorithm: parse(SwitchPlans.all_reduce(ranks)))))
        .to all(eq([{ 1 => 256, 3 => 258, 64 => 320 }.fetch(ranks)] * 200))
    end
  end

  it "gives each op an operand on every rank of its own channel, in the order of the ranks" do
    row, column = [[2, 3], [1, 3]].map { |ranks| ranks.map { [_1, "input", 1] } }
    expect(moves_of(parse(SwitchPlans.two_level), 3)).to match([include("from" => row, "to" => row), include("from" => column, "to" => column)])
    expect(moves_of(parse(SwitchPlans.packets(3)), 1)[1])
      .to include("from" => [[1, "scratch", 1]], "packets" => [[0, "scratch", 1], [2, "scratch", 1]], "unpacks" => true)
    expect(parse(SwitchPlans.packets(1)).steps).to eq(2)
  end

  it "saves them in our format, lists them and draws them" do
    SwitchPlans.all.map { parse(_1) }.each do |plan|
      expect(C::Plan.parse(plan.to_json)).to eq(plan).and have_attributes(to_text: plan.to_text, to_svg: plan.to_svg, same_order?: true)
    end
    plan = parse(SwitchPlans.all_reduce(2))
    expect(plan.to_text).to include("reduce in[0..1], 1:in[0..1] <- in[0..1] + 1:in[0..1]")
    expect(plan.to_svg.scan("<line ").size).to eq(4)
  end

  it "reads the older files, which say buff and count no output" do
    file = SwitchPlans.all_reduce(2)
    older = JSON.generate(file).gsub('"buffer_type"', '"buff"').gsub('"output_chunks":4', '"output_chunks":0')
    expect(C::Plan.parse(older)).to eq(parse(file))
  end

  context "when damaged", :bad_input do
    def refuse(message) = raise_error(C::PlanError, message)

    it "refuses a switch op that no signals enclose, since it synchronises nothing" do
      %i[all_reduce all_gather reduce_scatter].each do |name|
        early, late = [0, -1].map { |place| ->(_, ops) { ops.insert(place, ops.delete_at(2)) } }
        expect { changed(SwitchPlans.public_send(name, 3), &early) }.to refuse(/race on rank 0's .* before rank 0 has made the call/)
        expect { changed(SwitchPlans.public_send(name, 3), &late) }.to refuse(/race on rank 0's .* after rank 0 has ended the call/)
      end
    end

    it "refuses chunks that are folded by two ranks, twice, or by none" do
      expect { changed(SwitchPlans.all_reduce(3)) { |_, ops| ops[2][:dst_buff][0][:index] = ops[2][:src_buff][0][:index] = 3 } }
        .to refuse(/A race on rank 0's input\[3\]/)
      expect { changed(SwitchPlans.all_reduce(3)) { |_, ops| ops.insert(2, ops[2]) } }.to refuse(/doubles the input of rank 0/)
      expect { changed(SwitchPlans.all_reduce(3)) { |_, ops| ops.delete_at(2) } }.to refuse(/input\[4\] lacks the input of ranks 1, 2/)
      expect { changed(SwitchPlans.two_level) { |_, ops| ops[5] = ops[2] } }.to refuse(/race on rank 2's input\[1\]/)
    end

    it "takes each rank's own word for the buffer that it binds" do
      expect { changed(SwitchPlans.reduce_scatter(2)) { |gpu| gpu[:channels].last[:buffer_type] = "s" } }
        .to refuse(/rank 1's scratch\[0\] is out of range/)
    end

    it "refuses packets that never come, or that another store overwrites" do
      expect { changed(SwitchPlans.packets(3)) { |_, ops| ops.reverse! } }.to refuse(/deadlocks.*read_put_packets/m)
      expect { changed(SwitchPlans.packets(3)) { |_, ops| ops.pop } }.to refuse(/deadlocks.*No step writes any to rank 0's scratch\[2\]/)
      expect { changed(SwitchPlans.packets(3)) { |_, ops| ops << { **ops[1], name: "gstore" } } }.to refuse(/scratch\[2\].*chunk of its own/)
      expect { changed(SwitchPlans.packets(3)) { |_, ops| ops << { **ops[1], dst_buff: [{ switch_channel_id: 0, index: 0, size: 1 }] } } }
        .to refuse(/A race on rank 0's scratch\[0\].*chunk of its own/)
    end

    it "refuses a group whose ranks cannot all join it" do
      { [0, 1, 2] => /Rank 2 is out of range in a switch channel of rank 1/, [0, 1, 1] => /Rank 1 comes twice/, [0] => /is not among them/,
        [] => /is not among them/, [1] => /Rank 0 has a switch channel for ranks \[0, 1\], and rank 1 has none to match/ }.each do |ranks, message|
        expect { changed(SwitchPlans.all_reduce(2)) { |gpu| gpu[:channels].last[:rank_groups][0][:ranks] = ranks } }.to refuse(message)
      end
      expect { changed(SwitchPlans.all_reduce(2)) { |gpu| gpu[:channels] << gpu[:channels].last } }.to refuse(/rank 0 has none to match/)
      expect { changed(SwitchPlans.all_reduce(2)) { |gpu| gpu[:channels].last.delete(:buffer_type) } }.to refuse(/rank 1 has no buffer_type/)
    end

    it "names what is wrong with an op, and its line" do
      { /Switch channel 1 is out of range/ => { src_buff: [{ switch_channel_id: 1, index: 2, size: 2 }] },
        /lacks its switch_channel_id/ => { dst_buff: [{ type: "i", index: 2, size: 2 }] },
        /differ in size/ => { dst_buff: [{ switch_channel_id: 0, index: 2, size: 1 }] },
        /one src_buff and one dst_buff/ => { src_buff: [] }, /local buffer needs a type/ => { name: "gstore" },
        /needs one of channel_ids/ => { name: "glre" }, /Only glres, gstore and gstorepkt/ => { name: "copy" } }.each do |message, fields|
        expect { changed(SwitchPlans.all_reduce(2)) { |_, ops| ops[2].merge!(fields) } }.to refuse(/#{message}.* at line 1\)/)
      end
    end

    it "stops reading once the ops stand for too many operands" do
      expect { changed(SwitchPlans.all_reduce(64)) { |_, ops| ops.concat([ops[2]] * 8200) } }.to refuse(/too large: by line 1/)
    end
  end
end
