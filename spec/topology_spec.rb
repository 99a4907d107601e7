# frozen_string_literal: true

RSpec.describe Ignis::Collective::Topology do
  def table(name) = File.read(File.join(__dir__, "fixtures/topology/#{name}.txt"))
  def parse(name, **options) = C::Topology::Matrix.parse(table(name), **options)

  describe "Matrix.parse" do
    it "reads an NVSwitch machine" do
      matrix = parse("nvswitch")
      expect(matrix).to have_attributes(device_ids: [*0..7], full_p2p_mesh?: true, paths: have_attributes(size: 56))
      expect(matrix.paths[[0, 7]]).to have_attributes(src_device: 0, dst_device: 7, interconnect_type: :nvlink, bandwidth_gbps: 900,
                                                      performance_rank: 0, p2p_supported: true, native_atomics: true)
    end

    it "reads two sockets, and rings them with two crossings" do
      matrix = parse("two_sockets")
      expect([2, 4, 1].map { matrix.path(0, _1).interconnect_type }).to eq(%i[pcie_p2p pcie_p2p host_staged])
      ring = matrix.optimal_ring_order
      expect(ring.zip(ring.rotate).count { |from, to| from.even? != to.even? }).to eq(2)
    end

    it "reads a machine with no peer access" do
      matrix = parse("workstation", p2p: false)
      expect([matrix.full_p2p_mesh?, matrix.inspect]).to match([false, /device_ids=\[0, 1, 2, 3\].*host_staged/])
      expect(matrix.to_s.lines.last.split).to eq(%w[GPU3 host_staged host_staged host_staged X])
    end

    it "reads a table that was pasted or saved elsewhere" do
      text = table("cube_mesh")
      peer_access = "\tGPU0\tGPU1\n GPU0\tX\tOK\n GPU1\tCNS\tX\n"
      [text.gsub("\t", "    "), text.gsub("\n", "\r\n"), "\uFEFF#{text}", "$ nvidia-smi topo -m\n#{text.delete("\e")}", text + peer_access,
       peer_access + text].each do |variant|
        expect(C::Topology::Matrix.parse(variant).paths.transform_values(&:to_s)).to eq(parse("cube_mesh").paths.transform_values(&:to_s))
      end
    end

    it "names what is wrong with a table" do
      text = table("workstation")
      { "" => /no GPU table/, text.sub("PHB", "USB") => /"USB" from GPU0 to GPU1/, text.sub(/^GPU2.*\n/, "") => /no row for GPU2/,
        text.sub("PHB\t X ", " X \tPHB") => /X in its own column/, "\xFF" => /no GPU table/ }.each do |damaged, message|
        expect { C::Topology::Matrix.parse(damaged) }.to raise_error(C::TopologyError, message)
      end
    end
  end

  it "has the original's nominal figures" do
    path = C::Topology::Path.new(src_device: 0, dst_device: 1, interconnect_type: :pcie_p2p, performance_rank: 1, p2p_supported: true)
    expect(path).to have_attributes(bandwidth_gbps: 32, latency_us: 5, native_atomics: false)
    expect(described_class::INTERCONNECT_TYPES.fetch(:none)).to eq(bandwidth_gbps: 0, latency_us: Float::INFINITY)
  end

  it "detects every GPU that there is" do
    detector = C::Topology::Detector.new
    expect([detector.all_device_ids, detector.matrix.device_ids]).to all(eq([*0...C.gpu_count]))
    expect(detector.enable_all_p2p!).to eq(detector.matrix.paths.transform_values(&:p2p_supported))
  end

  describe Ignis::Collective::TransportSelector do
    subject(:selector) { described_class.new([0, 1, 2, 3], matrix: parse("two_sockets")) }

    it "picks each pair's transport" do
      expect(selector.initialize!).to be_ready
      expect(selector.select_transport(0, 2)).to have_attributes(transport_type: :pcie_p2p, estimated_bandwidth: 32.0, dst_device: 2)
      expect([selector.select_transport(0, 1).transport_type, selector.select_transport(1, 1)]).to eq([:host_staged, nil])
      expect { selector.select_transport(0, 5) }.to raise_error(C::TopologyError, /GPU 5/)
    end

    it "gives transports of the original's classes" do
      expect([2, 1].map { selector.select_transport(0, _1).class }).to eq([C::Transport::P2PTransport, C::Transport::HostStagedTransport])
      expect(described_class.new([0, 3], matrix: parse("cube_mesh")).select_transport(3, 0))
        .to have_attributes(transport_type: :nvlink, estimated_bandwidth: parse("cube_mesh").path(3, 0).bandwidth_gbps, src_device: 3)
      expect(described_class::TRANSPORT_CLASSES.fetch_values(*described_class::TRANSPORT_PRIORITY))
        .to eq(([C::Transport::P2PTransport] * 2) + ([C::Transport::IPCTransport] * 2) + ([nil] * 3))
    end

    it "sums up" do
      expect(selector.performance_summary).to match(total_paths: 12, transports: { pcie_p2p: 4, host_staged: 8 },
                                                    min_bandwidth_gbps: 12, ring_order: [0, 1, 3, 2])
    end
  end

  describe Ignis::Collective::DeviceManager do
    it "manages every GPU by default" do
      manager = described_class.new
      expect(manager).to have_attributes(size: C.gpu_count, ready?: false, topology: nil)
      expect(manager.initialize!).to have_attributes(ready?: true, topology: be_a(C::Topology::Detector))
      expect(manager.optimal_ring_order).to match_array(manager.device_ids)
      expect(manager.p2p_summary).to include(gpu_count: C.gpu_count, p2p_enabled: 0)
      expect { manager.synchronize!(99) }.to raise_error(ArgumentError, /GPU 99/)
      expect(manager.tap(&:destroy!)).not_to be_ready
    end

    it "describes a GPU, makes it current and waits for it", gpus: 1 do
      manager = described_class.new(device_ids: [0]).initialize!
      uuid = ENV.key?("SPEC_HIP") ? /\AGPU-(\h{16}|\h{4}:\h\h:\h\h\.\h)\z/ : /\AGPU-\h{8}-/
      expect([manager.device(0), manager.device(1)]).to match([have_attributes(name: /\w/, uuid:, total_memory: be > 2**30), nil])
      current = Thread.new { manager.set_device!(0) || Cuda.fetch(:cuCtxGetCurrent) }.value
      expect(current).to eq(Cuda.fetch(:cuDevicePrimaryCtxRetain, 0))
      Cuda.holding(Cuda.non_blocking_stream) { expect { Timeout.timeout(0.05) { manager.synchronize_all! } }.to raise_error(Timeout::Error) }
    end
  end
end
