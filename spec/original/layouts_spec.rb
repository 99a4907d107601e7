# frozen_string_literal: true

RSpec.describe "What the original's algorithms say of themselves" do
  def matrix(name) = C::Topology::Matrix.parse(File.read(File.join(ROOT, "spec/fixtures/topology/#{name}.txt")))

  # The ranks below +rank+ and itself. +children+ has each rank's.
  def descendants(children, rank) = [rank, *children[rank].flat_map { descendants(children, _1) }]

  it "has the original's structs" do
    { "Ring::ChunkInfo" => %i[chunk_id dst_rank offset size src_rank], "Tree::TreeNode" => %i[children depth gpu_id parent rank],
      "DoubleBinaryTree::TreeNode" => %i[gpu_id left_child parent rank right_child tree_id],
      "TopologyRouter::SwitchGroup" => %i[bandwidth_gbps gpu_ids switch_id],
      "Pipeliner::PipelineStage" => %i[chunk_id offset size state] }.each do |name, fields|
      expect(C::Algorithms.const_get(name).members).to match_array(fields)
    end
  end

  it "refuses lists that are no GPUs", :bad_input do
    { [] => /cannot be empty/, [0, -1] => /Invalid GPU IDs: \[-1\]/, nil => /Give an Array/, [0] * 9999 => /got 9999/ }.each do |ids, message|
      expect { C::Algorithms::Ring.new(ring_order: ids, transport_selector: nil) }.to raise_error(ArgumentError, message)
      expect { C::Algorithms::Tree.new(gpu_ids: ids, transport_selector: nil) }.to raise_error(ArgumentError, message)
    end
  end

  describe Ignis::Collective::Algorithms::Ring do
    subject(:ring) { described_class.new(ring_order: [0, 2, 3, 1], transport_selector: selector) }

    let(:selector) { C::TransportSelector.new([0, 1, 2, 3], matrix: matrix("nvswitch")) }

    it "cuts bytes into chunks of whole elements" do
      expect(ring).to have_attributes(ring_order: [0, 2, 3, 1], n_gpus: 4, transport_selector: selector)
      expect([0, 1, 1024, 1025].map { ring.calculate_chunk_size(_1) }).to eq([0, 1, 256, 257])
      expect(ring.chunk_layout(40, 4)).to eq([[0, 12, 0, 3], [12, 12, 3, 3], [24, 12, 6, 3], [36, 4, 9, 1]])
    end

    it "refuses sizes that cannot be cut", :bad_input do
      expect { ring.chunk_layout(41, 4) }.to raise_error(ArgumentError, /41 bytes are not a whole number/)
      expect { ring.chunk_layout(40, 0) }.to raise_error(ArgumentError, /element's size .* got 0/)
      expect { ring.calculate_chunk_size(-1) }.to raise_error(ArgumentError, /size .* got -1/)
    end
  end

  describe Ignis::Collective::Algorithms::Tree do
    it "is a heap" do
      tree = described_class.new(gpu_ids: [9, 8, 7, 6, 5, 4], transport_selector: nil)
      expect(tree.tree.map { _1.to_h.values_at(:rank, :gpu_id, :parent, :children, :depth) })
        .to eq([[0, 9, nil, [1, 2], 0], [1, 8, 0, [3, 4], 1], [2, 7, 0, [5], 1], [3, 6, 1, [], 2], [4, 5, 1, [], 2], [5, 4, 2, [], 2]])
    end
  end

  describe Ignis::Collective::Algorithms::DoubleBinaryTree do
    it "builds two binary trees over all ranks, in which at most one rank has children twice" do
      (1..33).each do |count|
        trees = described_class.new(gpu_ids: [*1..count], transport_selector: nil).build!
        inner = trees.map.with_index do |nodes, tree_id|
          children = nodes.map { [_1.left_child, _1.right_child].compact }
          expect(descendants(children, nodes.index { _1.parent.nil? })).to match_array(0...count)
          expect(nodes).to all(have_attributes(tree_id:).and(satisfy { _1.gpu_id == _1.rank + 1 }))
          nodes.filter_map(&:parent)
        end
        expect(inner.inject(:&).size).to be <= count % 2
      end
    end
  end

  describe Ignis::Collective::Algorithms::TopologyRouter do
    def router(name, gpu_ids = [*0..7]) = described_class.new(gpu_ids:, topology: matrix(name))

    it "groups the GPUs that a switch or NVLink joins" do
      expect(router("two_sockets").switch_groups.map { [_1.switch_id, _1.gpu_ids, _1.bandwidth_gbps] })
        .to eq([[0, [0, 2], 32], [1, [1, 3], 32], [2, [4, 6], 32], [3, [5, 7], 32]])
      expect(router("cube_mesh").switch_groups.map(&:gpu_ids)).to eq([[*0..7]])
      expect(router("workstation", [3, 1]).switch_groups.map { [_1.gpu_ids, _1.bandwidth_gbps] }).to eq([[[1], nil], [[3], nil]])
    end

    it "routes directly, and rings two sockets with two crossings" do
      routes = router("two_sockets", [7, 2, 5, 0])
      expect([routes.get_path(0, 3), routes.get_path(1, 1)]).to eq([[7, 0], [2]])
      ring = routes.optimal_ring_order
      expect([ring.sort, ring.zip(ring.rotate).count { |from, to| from.even? != to.even? }]).to eq([[0, 2, 5, 7], 2])
    end

    it "hangs a tree from any root, also where ranks share a GPU" do
      ids = [7, 2, 5, 2, 0]
      ids.each_index do |root|
        nodes = router("two_sockets", ids).optimal_tree_structure(root:)
        expect(descendants(nodes.transform_values { _1[:children] }, root)).to match_array(0..4)
        expect(nodes[root]).to include(parent: nil, depth: 0, gpu_id: ids[root])
        nodes.each { |parent, node| expect(nodes.values_at(*node[:children])).to all(include(parent:, depth: node[:depth] + 1)) }
      end
    end

    it "suggests a tree for little and the ring for much" do
      routes = described_class.new(gpu_ids: [*0..7], topology: C::Topology::Detector.new(matrix: matrix("nvswitch")))
      expect([64, 1 << 30].map { routes.suggest_algorithm(_1) }).to eq(%i[tree ring])
    end

    it "looks at this machine by default", gpus: 1 do
      expect(described_class.new(gpu_ids: [0, 0])).to have_attributes(optimal_ring_order: [0], switch_groups: [have_attributes(gpu_ids: [0])])
    end

    it "names what is wrong", :bad_input do
      expect { router("workstation") }.to raise_error(C::TopologyError, /GPU ?4/)
      expect { described_class.new(gpu_ids: [0], topology: "x") }.to raise_error(ArgumentError, /Topology::Matrix, got String/)
      expect { described_class.new(gpu_ids: [99]) }.to raise_error(ArgumentError, /Invalid GPU IDs: \[99\]/)
      expect { router("nvswitch").get_path(0, 8) }.to raise_error(ArgumentError, "Invalid GPU index: 8. Valid: 0-7")
      expect { router("nvswitch").optimal_tree_structure(root: -1) }.to raise_error(ArgumentError, /Invalid GPU index: -1/)
      expect { router("nvswitch").suggest_algorithm(-1) }.to raise_error(ArgumentError, /size.*-1/)
    end
  end

  describe Ignis::Collective::Algorithms::Pipeliner do
    let(:calls) { [] }
    let(:work) do
      { buffers: [], total_size: 28, dtype: :float32, op: :max,
        transfer_fn: ->(_, *rest) { calls << [:copy, *rest] }, reduce_fn: ->(_, *rest) { calls << [:fold, *rest] } }
    end

    it "has the original's defaults" do
      expect(described_class.new).to have_attributes(chunk_size: 524_288, num_stages: 2)
      expect(%w[PENDING TRANSFERRING COMPUTING COMPLETE].map { described_class.const_get("STATE_#{_1}") })
        .to eq(%i[pending transferring computing complete])
    end

    it "copies ahead of reducing, in whole elements, with the streams in turn" do
      described_class.new(chunk_size: 14).execute_pipelined(**work, streams: %i[a b])
      expect(calls).to eq([[:copy, 0, 12, :a], [:copy, 12, 12, :b], [:fold, 0, 12, :float32, :max, :a], [:copy, 24, 4, :a],
                           [:fold, 12, 12, :float32, :max, :b], [:fold, 24, 4, :float32, :max, :a]])
    end

    it "takes one stage, more stages than chunks, and no bytes" do
      [[1, 28], [99, 28], [2, 0]].each do |num_stages, total_size|
        described_class.new(chunk_size: 16, num_stages:).execute_pipelined(**work, total_size:)
      end
      expect(calls.map(&:first)).to eq(%i[copy fold copy fold copy copy fold fold])
    end

    it "sizes a chunk for 50 microseconds of the slower stage" do
      sizes = [[0.1, 1e3], [21, 1e3], [900, 2.6], [900, 1e4]].map do |bandwidth_gbps, compute_gflops|
        described_class.optimal_chunk_size(bandwidth_gbps:, compute_gflops:)
      end
      expect(sizes).to eq([64 << 10, 1 << 20, 512 << 10, 4 << 20])
    end

    it "names what is wrong before it calls anything", :bad_input do
      expect { described_class.new(num_stages: 0) }.to raise_error(ArgumentError, /num_stages .* got 0/)
      expect { described_class.optimal_chunk_size(bandwidth_gbps: 0, compute_gflops: 1) }.to raise_error(ArgumentError, /positive/)
      { { reduce_fn: nil } => /reduce_fn must respond to call/, { total_size: 27 } => /27 bytes/, { dtype: :half } => /dtype: :half/ }
        .each { |wrong, message| expect { described_class.new.execute_pipelined(**work, **wrong) }.to raise_error(ArgumentError, message) }
      expect { described_class.new.execute_pipelined_all_reduce(ring: [0], **work.except(:transfer_fn, :reduce_fn)) }
        .to raise_error(ArgumentError, /Ring, got Array/)
      expect(calls).to be_empty
    end
  end
end
