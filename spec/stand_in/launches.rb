# frozen_string_literal: true

peers = ENV.fetch("STAND_IN_PEERS")

# Run by spec/stand_in_spec.rb.
RSpec.describe "What reaches the driver", mode: Helpers::Mode.new("every GPU", 8) do
  let(:comm) { communicator(8) }
  let(:tensors) { comm.buffers(rows(8, 9000)) }

  # The kernel, the GPU, and the GPUs whose tensors or packets it moved.
  def launches(&)
    StandIn.logged(&).filter_map { _1.match(/\Alaunch kernel=(\w+) device=(\d) touched=(\d*)/) }
           .map { |line| [line[1], line[2].to_i, line[3].chars.map(&:to_i)] }
  end

  it "finds the links that there are" do
    mapped = C::Topology::Detector.new.matrix.paths.each_value.count { _1.interconnect_type == :nvlink }
    expect([C.gpu_count, mapped]).to eq([8, { "all" => 56, "islands" => 24, "none" => 0 }.fetch(peers)])
  end

  if peers == "all"
    { direct: "direct", ring: "plan", tree: "plan", Plans.all_pairs_packets(8) => "packets" }.each do |algorithm, kernel|
      it "launches the #{kernel} kernel once a GPU for #{algorithm.is_a?(Symbol) ? algorithm : "a written plan"}" do
        seen = tensors && launches { comm.all_reduce(tensors, algorithm:) && comm.barrier }
        expect(seen.map { _1.first(2) }).to match_array([kernel].product([*0..7]))
        expect(seen.flat_map(&:last).size).to be > 8
      end
    end

    Helpers::ALGORITHMS.each do |algorithm|
      it "replays a graph of eight GPUs by #{algorithm}" do
        stream = C::Stream.new(device: 3)
        graph = tensors && stream.capture { comm.all_reduce(tensors, algorithm:, stream:) }
        expect(values(tensors)).to eq(rows(8, 9000))
        expect(launches { 2.times { graph.replay }.then { stream.synchronize } }.map { _1[1] }.tally).to eq((0..7).to_h { [_1, 2] })
        expect(values(tensors)).to all(eq(sum_of(rows(8, 9000)).map { 8 * _1 }))
      end
    end
  else
    it "stages what crosses no link, and addresses the rest" do
      lines = tensors && StandIn.logged { comm.all_reduce(tensors, algorithm: :ring) }
      expect(lines.grep(/\Acopy/)).not_to be_empty
      expect(lines.grep(/touched=\d\d/).any?).to be(peers == "islands")
    end
  end

  it "turns a repeated call on one GPU into a graph of that GPU" do
    C::Communicator.open(gpu_ids: [5, 5]) do |pair|
      tensors = pair.buffers(rows(2, 100))
      lines = StandIn.logged { 8.times { pair.all_reduce(tensors) } }
      expect(lines.grep(/\Agraph/)).to eq(["graph device=5 nodes=1"] * 4)
      expect(values(tensors)).to all(eq(sum_of(rows(2, 100)).map { 128 * _1 }))
    end
  end

  [[6, 1, 4, 3], [7, 7, 2, 2, 5], [5, 4]].each do |gpu_ids|
    it "launches only on the GPUs #{gpu_ids}" do
      C::Communicator.open(gpu_ids:) do |some|
        given = rows(gpu_ids.size, 9000)
        seen = launches { Helpers::ALGORITHMS.each { expect(values(some.all_reduce(some.buffers(given), algorithm: _1))).to all(eq(sum_of(given))) } }
        expect(seen.map { _1[1] }.uniq).to match_array(gpu_ids.uniq)
      end
    end
  end
end
