# frozen_string_literal: true

RSpec.describe "Plan files" do
  let(:folder) { Dir.mktmpdir }
  let(:stored) { File.join(ROOT, "spec/fixtures/plans/version_1.json") }

  after { FileUtils.rm_r(folder) }

  def load(text) = C::Plan.load(File.join(folder, "plan.json").tap { File.binwrite(_1, text) })

  def all_reduced(algorithm)
    comm = communicator(algorithm.ranks)
    values(comm.all_reduce(comm.buffers(rows(comm.size, 1001)), algorithm:))
  end

  # In MSCCL++'s format, out of place: each rank sends its input, and adds what it gets.
  def foreign(way: "port", **top)
    gpus = [1, 0].each_with_index.map do |peer, id|
      own = ->(type) { { type:, index: 0, size: 2 } }
      link = { channel_type: way, channel_ids: [0] }
      ops = [{ name: "pwsf", src_buff: [own["i"]], dst_buff: [{ buffer_id: 0, index: 0, size: 2 }], **link }, { name: "nop" },
             { name: "wait", **link }, { name: "re", src_buff: [own["i"], own["s"]], dst_buff: [own["o"]], reduce_op: "sum" }]
      # The ids of a thread block index these lists, in which the first entries are for no one.
      { id:, input_chunks: 2, output_chunks: 2, scratch_chunks: 2, channels: [{ channel_type: way, connected_to: [peer, peer] }],
        remote_buffers: [{ rank: peer, type: "i" }, { rank: peer, type: "s" }], semaphores: [],
        threadblocks: [{ id: 0, ops:, channels: [{ **link, channel_ids: [1] }],
                         remote_buffer_refs: [{ access_channel_type: way, remote_buffer_ids: [1] }] }] }
    end
    JSON.pretty_generate({ name: "sum", collective: "allreduce", protocol: "Simple", inplace: false, use_double_scratch_buffer: true, gpus:, **top })
  end

  it "gives back what was saved, built-in plans too" do
    built_in = Gallery::COLLECTIVES.product(Helpers::ALGORITHMS).map { C::Plan.builtin(*_1, ranks: 5) }
    (Gallery::COLLECTIVES.flat_map { Gallery.plans(_1, 4) } + built_in).each do |plan|
      copies = [C::Plan.load(plan.save(File.join(folder, "plan.json")) && File.join(folder, "plan.json")), Marshal.load(Marshal.dump(plan))]
      expect(copies.map { [_1, _1.name, _1.to_text] }).to all(eq([plan, plan.name, plan.to_text]))
    end
    expect([Plans.ring(4), Plans.ring(4), Plans.all_pairs(4)].uniq.size).to eq(2)
  end

  it "opens a file of version 1, with every kind of step, and writes it as it was" do
    plan = C::Plan.load(stored)
    expect(plan).to have_attributes(name: "every step", collective: :all_reduce, ranks: 2, chunks: 2, instances: 2, to_json: File.read(stored))
    expect(all_reduced(plan)).to all(eq(sum_of(rows(2, 1001))))
  end

  it "runs MSCCL++'s memory and port channels, and keeps their plans in our format" do
    plans = %w[memory port].map { load(foreign(way: _1)) }
    expect((plans + plans.map { load(_1.to_json) }).flat_map { all_reduced(_1) }).to all(eq(sum_of(rows(2, 1001))))
  end

  it "runs MSCCL++'s ring of one, in which a rank signals itself on one channel and waits on another" do
    plan = JSON.parse(foreign)
    plan["gpus"].each do |gpu|
      gpu["channels"] << { channel_type: "memory", connected_to: [gpu["id"]] * 2 }
      ops = %w[signal wait].each_with_index.map { |name, id| { name:, channel_type: "memory", channel_ids: [id] } }
      gpu["threadblocks"] << { id: 1, ops:, channels: [{ channel_type: "memory", channel_ids: [0, 1] }] }
    end
    expect(all_reduced(load(plan.to_json))).to all(eq(sum_of(rows(2, 1001))))
  end

  it "is not changed by a BOM, CRLF or UTF-16" do
    [foreign, File.read(stored)].each do |text|
      variants = ["\uFEFF#{text}", text.gsub("\n", "\r\n"), "\uFEFF#{text}".encode("UTF-16LE")]
      expect(variants.map { load(_1) } << C::Plan.parse(variants.first)).to all(eq(load(text)))
    end
  end

  context "with bad input", :bad_input do
    it "points at the line of a step that is at fault" do
      text = foreign(use_double_scratch_buffer: false)
      line = text.lines.index { _1.include?('"pwsf"') }
      expect { load(text.gsub("\n", "\r\n")) }.to raise_error(C::PlanError, /one call and the next: the put at .*plan.json:#{line} /)
      expect { load(File.read(stored).sub('"count":1', '"count":3')) }.to raise_error(C::PlanError, /out of range in the .* at .*plan.json:5 /)
    end

    it "names what is wrong with a file" do
      ours = File.read(stored)
      { "" => /empty or truncated/, ours[0, 400] => /truncated at line 6/, "[1]" => /malformed/, "{}" => /no plan/, "\xFF\x00".b => /not JSON/,
        ours.sub('"version":1', '"version":2') => /version 2.*newer gem/, ours.sub('"op":"wait"', '"op":"sleep"') => /line \d+.*sleep/,
        ours.sub('"chunks":2', '"chunks":-2') => /-2/, ours.sub('"count"', '"cuont"') => /cuont/, foreign(collective: "sendrecv") => /sendrecv/,
        foreign.sub('"buffer_id": 0', '"buffer_id": 7') => /Remote buffer 7 is out of range.*line/, foreign.sub("nop", "nap") => /Unknown op.*nap/ }
        .each { |text, message| expect { load(text) }.to raise_error(C::PlanError, message) }
    end

    it "refuses what is too large" do
      huge = File.read(stored).gsub('"count":1', '"count":60000').sub('"chunks":2', '"chunks":65536')
                 .sub(/"scratch":\[.*?\]/, '"scratch":[99999,99999]')
      expect { load(huge) }.to raise_error(C::PlanError, /too large/)
      expect { C::Plan.load("/dev/zero") }.to raise_error(C::PlanError, /32 MiB/)
      expect { C::Plan.define(:broadcast, ranks: 1) { _1.root.barrier(0..5000) } }.to raise_error(C::PlanError, /too large/)
    end

    it "says why a file cannot be read or written" do
      File.mkfifo(File.join(folder, "pipe"))
      [folder, File.join(folder, "none"), nil, "a\0"].each { |path| expect { C::Plan.load(path) }.to raise_error(C::PlanError, /Cannot read/) }
      expect { C::Plan.load(File.join(folder, "pipe")) }.to raise_error(C::PlanError, /empty/)
      expect { Plans.ring(2).save(folder) }.to raise_error(C::PlanError, /Cannot write/)
      expect { C::Plan.builtin(:all_reduce, :auto, ranks: 2) }.to raise_error(C::PlanError, /built-in plans are/)
    end
  end
end
