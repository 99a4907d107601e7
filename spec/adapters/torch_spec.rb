# frozen_string_literal: true

RSpec.describe "Torch tensors", needs: :torch do
  Helpers::MODES.reject(&:isolate).each do |mode|
    context "with #{mode.name}", mode.metadata do
      let(:comm) { communicator(2) }
      let(:kind) { Torch::Tensor }
      let(:maker) { 'require "torch"; def make(rows) = Torch.tensor(rows).float.to(comm.device == :cpu ? "cpu" : "cuda:%d" % comm.device)' }
      let(:freeing) { "resize!(100_000)" }

      def place(device) = device == :cpu ? "cpu" : "cuda:#{device}"
      def tensor(rows, device) = Torch.tensor(rows, dtype: :float32).to(place(device))
      def on_ranks(*tensors) = tensors.zip(comm.devices).map { |tensor, device| tensor.to(place(device), copy: true) }

      include_examples "a library's tensors"

      it "reduces every dtype as Torch adds it" do
        Torch.manual_seed(1)
        %i[float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 complex128 complex64].each do |dtype|
          given = Array.new(2) { dtype.start_with?("complex") ? Torch.randn(3, 5, dtype:) : (Torch.rand(3, 5) * 100).to(dtype:) }
          copies = comm.all_gather(comm.all_reduce(on_ranks(*given))).flatten
          expect(copies.map { [_1.dtype, Torch.equal(_1.cpu, given.inject(:+))] }).to all(eq([dtype, true]))
        end
      end

      it "takes bools, scalars, empty tensors and parameters" do
        expect(values(comm.all_reduce(on_ranks(Torch.tensor([true, false]), Torch.tensor([true, true])), op: :min))).to all(eq([true, false]))
        expect(comm.all_gather(on_ranks(Torch.tensor(2.0), Torch.empty(0, 3))).last.map(&:shape)).to eq([[], [0, 3]])
        expect(values(comm.all_reduce(on_ranks(Torch.ones(1), Torch.ones(1)).map { Torch::NN::Parameter.new(_1) }))).to all(eq([2]))
      end

      it "comes after the work that Torch has queued", gpus: 1 do
        tensors = on_ranks(Torch.ones(2048, 2048), Torch.ones(2048, 2048))
        tensors.each { |tensor| 20.times { tensor.copy!(tensor.matmul(tensor).div(2048)) } && tensor.mul!(3) }
        expect(comm.all_reduce(tensors).map { [_1.min.item, _1.max.item] }).to all(eq([6, 6]))
      end
    end
  end

  it "refuses what it cannot take, each with a cure that works", :bad_input do
    complex = Torch.tensor([Complex(1, 2)])
    { Torch.eye(2).to_sparse => /sparse/, Torch.ones(1).expand([3]) => /not contiguous/, complex.conj => /lazy conjugate/,
      complex.conj.imag => /lazy negation/, Torch.quantize_per_tensor(Torch.ones(2), 0.5, 0, :qint8) => /of qint8/ }.each do |tensor, message|
      expect { C::Buffer.wrap(tensor) }.to raise_error(ArgumentError, message) do |error|
        cured = tensor.public_send(error.message[/Pass tensor\.(\w+)/, 1])
        expect(C::Buffer.wrap(cured).to_a).to eq(cured.to_a.flatten)
      end
    end
    expect { C::Buffer.wrap(Torch.empty(2, device: "meta")) }.to raise_error(ArgumentError, /on meta/)
  end
end
