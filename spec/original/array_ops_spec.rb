# frozen_string_literal: true

RSpec.describe Ignis::Collective::ArrayOps do
  Helpers::MODES.reject(&:isolate).first(2).each do |mode|
    context "with #{mode.name}", mode.metadata do
      let(:comm) { communicator(3) }

      it "all-reduces in place" do
        tensors = comm.buffers(rows(3, 50))
        expect(described_class.all_reduce(tensors, op: :max, comm:)).to be(tensors)
        expect(values(tensors)).to all(eq(rows(3, 50).transpose.map(&:max)))
      end

      it "concatenates tensors of any sizes, on a stream" do
        stream = C::Stream.new(device: comm.device)
        wholes = described_class.all_gather(comm.buffers([[1, 2], [], [3]], dtype: :int16), comm:, stream:)
        stream.synchronize
        expect(wholes).to match([have_attributes(to_a: [1, 2, 3], dtype: :int16, device: comm.device)] * 3)
      end

      it "takes objects with a pointer, as NvArrays are" do
        buffers = comm.buffers([[1], [2], [4]], dtype: :int64)
        arrays = buffers.map { duck(device_ffi_ptr: _1.to_ptr, nbytes: 8, dtype: :int64) }
        expect(values(described_class.all_gather(arrays, comm:))).to eq([[1, 2, 4]] * 3)
        described_class.all_reduce(arrays, comm:)
        expect(values(buffers)).to all(eq([7]))
      end

      it "concatenates between processes, and tells all of one's bad tensor" do
        crew = standing_crew(2)
        expect(crew.try("C::ArrayOps.all_gather(rank.zero? ? Object.new : buffer([1]), comm:)"))
          .to match([have_raised("ArgumentError", /byte size of Object/), have_raised("MismatchError", /byte size of Object/)])
        expect(crew.run("values(C::ArrayOps.all_gather([buffer([rank + 5] * (rank + 1))], comm:))")).to all(eq([[5, 6, 6]]))
      end

      it "names what is wrong", :bad_input do
        tensors = comm.buffers([[1], [2], [3]])
        %i[all_reduce all_gather].each do |name|
          expect { described_class.public_send(name, tensors, comm: nil) }.to raise_error(ArgumentError, /Communicator, got NilClass/)
          expect { described_class.public_send(name, tensors.drop(1), comm:) }.to raise_error(ArgumentError, "Expected 3 tensors, got 2")
          expect { described_class.public_send(name, [*tensors.drop(1), C::Buffer.zeros(1, dtype: :int32, device: comm.device)], comm:) }
            .to raise_error(ArgumentError, /dtypes/)
        end
        comm.destroy!
        expect { described_class.all_gather(tensors, comm:) }.to raise_error(C::CommunicatorError, /not initialized/)
      end
    end
  end

  it "gathers plain bytes of any length, in the dtype of the other tensors" do
    comm = communicator(2)
    expect(described_class.all_gather([+"ab", +"cde"], comm:)).to all(have_attributes(dtype: :uint8, to_binary: "abcde"))
    expect(values(described_class.all_gather([[4].pack("q"), C::Buffer.from([5], dtype: :int64)], comm:))).to all(eq([4, 5]))
  end

  it "gathers a library's tensors into flat ones of that library", needs: :numo do
    wholes = described_class.all_gather([Numo::Int32[[1, 2], [3, 4]], Numo::Int32[5]], comm: communicator(2))
    expect(wholes).to match([be_a(Numo::Int32).and(eq(Numo::Int32[1, 2, 3, 4, 5]))] * 2)
  end

  describe Ignis::Collective::NvArrayAdapter do
    def array(shape, dtype = :float32)
      buffer = C::Buffer.zeros(shape.inject(:*), dtype:)
      duck(data_ptr: buffer, nbytes: buffer.nbytes, dtype:, shape:)
    end

    it "has the original's codes and widths" do
      widths = { float32: 4, float64: 8, float16: 2, bfloat16: 2, int32: 4, int64: 8, int16: 2, int8: 1, uint8: 1, uint32: 4, uint64: 8 }
      expect([described_class::DTYPE_SIZES, described_class::DTYPE_CUDA_CODES]).to eq([widths, widths.keys.zip(0..10).to_h])
    end

    it "broadcasts only to the same dtype and shape" do
      targets = [array([2, 3]), C::Buffer.zeros(6), array([3, 2]), array([2, 3], :int32), C::Buffer.zeros(5)]
      expect(targets.map { described_class.broadcast_compatible?(array([2, 3]), [array([2, 3]), _1]) }).to eq([true, true, false, false, false])
    end

    it "describes tensors in the form that the algorithms take" do
      tensors = [[1, 2], [3, 4]].map { C::Buffer.from(_1, dtype: :int16) }
      info = described_class.buffer_info(tensors)
      expect(info).to include(sizes: [4, 4], devices: %i[cpu cpu], dtype: :int16)
      C::Algorithms::Ring.new(ring_order: [0, 1], transport_selector: nil).all_reduce(**info.except(:devices), op: :sum, streams: nil)
      expect(values(tensors)).to all(eq([4, 6]))
    end

    it "names what is wrong", :bad_input do
      expect { described_class.buffer_info([array([1]), array([1], :int8)]) }.to raise_error(ArgumentError, /float32, int8/)
      expect { described_class.buffer_info([Object.new]) }.to raise_error(ArgumentError, "cannot determine byte size of Object")
      expect { described_class.broadcast_compatible?(array([1]), nil) }.to raise_error(ArgumentError, /Array of tensors, got NilClass/)
    end
  end
end
