# frozen_string_literal: true

RSpec.describe Ignis::Collective::Transport do
  let(:device) { mode.gpus.zero? ? :cpu : 0 }

  def transport(name, **options) = C::Transport.const_get(name).new(src_device: device, dst_device: device, **options).initialize!
  def buffer(numbers, dtype: :float32) = C::Buffer.from(numbers, dtype:, device:)

  it "has the original's names and figures" do
    { P2PTransport: [:pcie_p2p, 32.0, 5.0], HostStagedTransport: [:host_staged, 12.0, 20.0], IPCTransport: [:cuda_ipc, 25.0, 10.0],
      VMMIPCTransport: [:cuda_vmm_ipc, 25.0, 10.0] }.each do |name, (transport_type, estimated_bandwidth, estimated_latency)|
      link = described_class.const_get(name).new(src_device: 0, dst_device: :cpu)
      expect(link).to be_a(described_class::Base).and have_attributes(transport_type:, estimated_bandwidth:, estimated_latency:, ready?: false)
      expect([link.class.transport_type, link.to_s]).to eq([transport_type, "#{transport_type} from GPU 0 to the host"])
    end
    expect(described_class::P2PTransport::BANDWIDTH_ESTIMATES).to eql(nvlink: 900.0, pcie_p2p: 32.0)
    expect(described_class::P2PTransport::LATENCY_ESTIMATES).to eql(nvlink: 1.0, pcie_p2p: 5.0)
    expect(transport(:P2PTransport, interconnect_type: :nvlink)).to have_attributes(transport_type: :nvlink, estimated_latency: 1.0)
    expect([transport(:IPCTransport), transport(:IPCTransport, exchange_method: :socket)].map(&:exchange_method)).to eq(%i[named_pipe socket])
  end

  it "is available where the devices are" do
    kinds = %i[Base P2PTransport IPCTransport VMMIPCTransport].map { described_class.const_get(_1) }
    expect(kinds.map(&:available?)).to all(be(C.gpu_count.positive?))
    expect(kinds.map { _1.available?(0, 99) }).to all(be(false))
    expect(kinds.map { _1.available?(:cpu, :cpu) }).to eq([true, false, true, true])
    expect(described_class::HostStagedTransport).to be_available
  end

  it "names what is wrong with a new one", :bad_input do
    expect { transport(:P2PTransport, interconnect_type: :usb) }.to raise_error(ArgumentError, /usb. Valid: \[:nvlink, :pcie_p2p\]/)
    expect { transport(:IPCTransport, exchange_method: :post) }.to raise_error(ArgumentError, /Invalid exchange method: post/)
    expect { transport(:HostStagedTransport, src_device: "0") }.to raise_error(ArgumentError, /Invalid GPU IDs: \["0"\]/)
    expect { transport(:VMMIPCTransport, dst_device: 99) }.to raise_error(ArgumentError, /Invalid GPU IDs: \[99\]/)
    expect { transport(:Base).transport_type }.to raise_error(NotImplementedError, /abstract/)
    expect(transport(:Base).inspect).to eq("#<Ignis::Collective::Transport::Base from the host to the host>")
  end

  Helpers::MODES.reject(&:isolate).first(2).each do |mode|
    %i[P2PTransport HostStagedTransport].each do |name|
      context "with #{name} on #{mode.name}", mode.metadata do
        let(:link) { transport(name) }

        it "copies so many bytes, at once or on a stream" do
          source, *targets = [[1, 2, 3, 4], [0] * 4, [0] * 4].map { buffer(_1, dtype: :uint8) }
          link.copy_async(targets[0].address, source.address, 3, nil)
          link.copy_async(targets[1].to_ptr, source.to_ptr, 1, C::Stream.new(device:))
          link.synchronize!
          expect(values([source, *targets])).to eq([[1, 2, 3, 4], [1, 2, 3, 0], [1, 0, 0, 0]])
          expect([link.ready?, link.tap(&:destroy!).ready?]).to eq([true, false])
        end

        it "copies from and to the host" do
          there = buffer([0, 0])
          back = "\0".b * 8
          stream = C::Stream.new(device:)
          link.copy_async(there.address, [5, 6].pack("f*").freeze, 8, stream)
          link.copy_async(back, there.address, 8, stream)
          stream.synchronize
          expect(back.unpack("f*")).to eq([5, 6])
        end

        it "refuses what it cannot copy", :bad_input do
          source, target = [[1, 2], [0]].map { buffer(_1) }
          expect { link.copy_async(target, source, 8, nil) }.to raise_error(ArgumentError, /8/)
          expect { link.copy_async(target, source, -1, nil) }.to raise_error(ArgumentError, /size .* got -1/)
          expect { link.copy_async(0, source, 4, nil) }.to raise_error(ArgumentError, /null/i)
          expect(target.to_a).to eq([0])
        end
      end
    end

    %i[IPCTransport VMMIPCTransport].each do |name|
      context "with #{name} on #{mode.name}", mode.metadata do
        let(:link) { transport(name) }
        let(:other) { standing_crew(1) }
        let(:opening) { "@link = C::Transport::#{name}.new(src_device: #{device.inspect}, dst_device: #{device.inspect}).initialize!" }

        after { link.destroy! }

        # What the other process makes of the handle, which it has +mapped+.
        def imported(handle, code) = other.run(<<~RUBY).first
          #{opening}; mapped = @link.import_handle(#{handle.bytes}.pack("C*"))
          (#{code}).tap { @link.close_imported_handle(mapped) }
        RUBY

        it "lets another process read and write a part of a Buffer" do
          whole = buffer(numbers(1, 5000), dtype: :int32)
          handle = link.export_handle(whole.slice(1500, 3000))
          expect(link.exported_handle).to eq(handle).and have_attributes(encoding: Encoding::BINARY)
          expect(imported(handle, "[mapped.device, mapped.to_a].tap { mapped.fill(-1) }")).to eq([device, numbers(1, 5000)[1500, 3000]])
          expect(whole.to_a).to eq(numbers(1, 5000).fill(-1, 1500, 3000))
        end

        it "maps nothing for a Buffer that has been freed, though another has its place" do
          freed = buffer([1, 2])
          handle = link.export_handle(freed)
          link.destroy!.then { freed.free }
          others = Array.new(20) { buffer([7, 7]) }
          expect { imported(handle, "mapped.fill(0)") }.to raise_error(/TransportError: .*memory has been freed/)
          expect { link.import_handle(handle) }.to raise_error(C::TransportError, /freed/)
          expect(values(others)).to all(eq([7, 7]))
        end

        it "exports the rest of a Buffer for a raw pointer into it" do
          whole = buffer([1, 2, 3, 4])
          expect(imported(link.export_handle(whole.address + 4), "mapped.to_binary")).to start_with([2, 3, 4].pack("f*"))
          expect(whole.to_a).to eq([1, 2, 3, 4])
        end

        it "sends so many bytes, after what is on the stream" do
          source, target = [[1, 2, 3, 4], [0] * 4].map { buffer(_1, dtype: :uint8) }
          stream = C::Stream.new(device:)
          transport(:HostStagedTransport).copy_async(target, source, 4, stream)
          expect(imported(link.send_async(target.address, 3, stream), "mapped.to_binary")).to eq("\1\2\3")
          expect(link.recv_async(buffer([0] * 4, dtype: :uint8), 2, nil).to_a).to eq([1, 2, 0, 0])
        end

        it "keeps a mapping after its exporter has ended, but makes no new one" do
          exporter = crew_of(1)
          handle, = exporter.run("#{opening}; @link.export_handle(C::Buffer.from([1, 2, 3], device: #{device.inspect})).tap { GC.start }")
          mapped = link.recv_with_handle(handle)
          exporter.close
          expect(mapped.to_a).to eq([1, 2, 3])
          expect { link.import_handle(handle) }.to raise_error(C::TransportError, /has ended/)
        end

        it "imports its own handle as a view, and closes it by itself, by its address or with the transport" do
          source = buffer([1, 2])
          views = Array.new(3) { link.import_handle(link.export_handle(source), flags: 0) }
          views.first.fill(7)
          [views[1], views[0].address].each { link.close_imported_handle(_1) }
          expect(views.map(&:freed?)).to eq([true, true, false])
          expect(transport(name).import_handle(link.exported_handle).to_a).to eq([7, 7])
          link.destroy!
          expect([views.last.freed?, link.exported_handle, link.ready?, source.to_a]).to eq([true, nil, false, [7, 7]])
        end

        it "refuses a handle that is none", :bad_input do
          handle = link.export_handle(buffer([1]))
          ["", "\0" * 64, handle.chop, handle.dup.tap { _1.setbyte(9, _1.getbyte(9) ^ 1) }].each do |damaged|
            expect { link.import_handle(damaged) }.to raise_error(ArgumentError, /not a handle from export_handle/)
          end
          expect { link.import_handle(nil) }.to raise_error(ArgumentError, /String, got NilClass/)
        end

        it "refuses what it cannot export, receive or close", :bad_input do
          expect { link.recv_async(buffer([0]), 4, nil) }.to raise_error(C::TransportError, /Nothing has been exported/)
          expect { link.export_handle(+"bytes") }.to raise_error(ArgumentError, /Copy it into a Buffer/)
          expect { link.export_handle(buffer([1]).tap(&:free)) }.to raise_error(ArgumentError, /freed/)
          expect { link.close_imported_handle(buffer([1])) }.to raise_error(ArgumentError, /not a mapping/)
          buffer([1]).tap { link.export_handle(_1) }.free
          expect { link.recv_async(buffer([0]), 4, nil) }.to raise_error(ArgumentError, /freed/)
        end

        if mode.gpus.positive?
          it "shares another library's allocation from a pointer on" do
            foreign = Cuda::Tensor.new(numbers(2, 1024), 0)
            link.synchronize!
            handle = link.export_handle(FFI::Pointer.new(foreign.data_ptr + 96))
            expect(imported(handle, "mapped.slice(0, 1000).to_a.tap { mapped.slice(0, 2).fill(-1) }")).to eq(numbers(2, 1024).drop(24))
            expect(foreign.to_a).to eq(numbers(2, 1024).fill(-1, 24, 2))
          ensure
            foreign&.free
          end

          it "needs a GPU to map GPU memory for", :bad_input do
            handle = link.export_handle(buffer([1]))
            expect(other.try("C::Transport::#{name}.new(src_device: 0, dst_device: :cpu).import_handle(#{handle.bytes}.pack('C*'))"))
              .to all(have_raised("ArgumentError", /must be a GPU/))
          end
        end
      end
    end
  end

  it "copies between two GPUs by the selector's choice", gpus: 2 do
    link = C::TransportSelector.new([0, 1]).initialize!.select_transport(0, 1)
    source, target = [0, 1].map { C::Buffer.from(numbers(_1, 999), device: _1) }
    link.copy_async(target.address, source.address, 3996, C::Stream.new(device: 0))
    link.synchronize!
    expect([link.ready?, target.to_a]).to eq([true, numbers(0, 999)])
  end
end
