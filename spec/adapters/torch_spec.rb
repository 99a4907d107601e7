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

      # Tensors that a product has saved for its backward.
      def saved(communicator)
        communicator.devices.map { |device| tensor([1, 2], device).tap { products[_1] = _1 * _1.clone.requires_grad!(true) } }
      end

      def products = @products ||= {}.compare_by_identity

      def stale?(tensor)
        products.fetch(tensor).sum.backward
        false
      rescue Torch::Error, RuntimeError => e
        e.message.include?("modified by an inplace operation") || raise
      end

      it "lets autograd see every write, on any number of ranks" do
        [communicator(1), comm].each do |ranks|
          others = ->(count) { ranks.devices.map { tensor([0] * count, _1) } }
          calls = [-> { ranks.all_reduce(_1) }, -> { ranks.all_reduce(_1, async: true) }, -> { ranks.all_reduce(_1.map(&:detach)) },
                   -> { ranks.all_reduce(_1, stream: C::Stream.new(device: ranks.device)) }, -> { ranks.all_reduce_many(_1.zip) },
                   -> { ranks.all_reduce(_1.map { |one| one[1..1] }) }, -> { ranks.all_reduce(_1.map { |one| C::Buffer.wrap(one) }) },
                   -> { ranks.all_gather(others.call(2 / ranks.size), into: _1) }, -> { ranks.reduce_scatter(others.call(2 * ranks.size), into: _1) },
                   -> { ranks.exchange(others.call(2), to: ranks.local_ranks, into: _1, from: ranks.local_ranks) }]
          expect(calls.map { |call| saved(ranks).tap(&call).tap { ranks.barrier }.map { stale?(_1) } }).to all(all(be(true)))
        end
      end

      it "leaves autograd alone where a call only reads, or is refused", :bad_input do
        refused = ->(tensors) { expect { comm.all_reduce([tensors.first, tensors.last[0..0]]) }.to raise_error(ArgumentError) }
        calls = [-> { comm.reduce(_1) }, -> { comm.broadcast!(_1) }, -> { comm.all_gather(_1) }, refused]
        expect(calls.map { |call| saved(comm).tap(&call).map { stale?(_1) } }).to eq([[true, false], [false, true], [false, false], [false, false]])
      end

      it "returns new tensors that stop a backward, on any number of ranks" do
        [communicator(1), comm].each do |ranks|
          inputs = ranks.devices.map { tensor([1, 2], _1).requires_grad!(true).exp }
          results = [ranks.all_gather(inputs), ranks.all_gather(inputs, async: true).value, ranks.reduce_scatter(inputs), ranks.gather(inputs),
                     ranks.scatter([inputs.first] * ranks.size), ranks.all_to_all(inputs.map { [_1] * ranks.size })]
          results.flatten.each { |result| expect { result.zero!.sum.backward }.to raise_error(C::Error, /Autograd/) }
          expect { inputs.each { _1.sum.backward } }.not_to raise_error
          expect(ranks.all_gather(inputs.map(&:detach)).flatten.map(&:requires_grad?).uniq).to eq([false])
        end
      end

      it "lets autograd see a write that came after a tensor was saved during an async call" do
        crew = standing_crew(3).tap { _1.run("#{maker}; comm.barrier") }
        crew.run("@work = comm.all_reduce(@y = make([1]), async: true); @loss = make([2]).requires_grad!(true).mul(@y).sum; nil", on: [0])
        crew.run("comm.all_reduce(make([1])); nil", on: [1, 2])
        expect(crew.try("@work.wait; @loss.backward", on: [0])).to match([have_raised(/Error/, /modified by an inplace operation/)])
      end

      it "does not let another view resize the storage that a call is waiting to write" do
        crew = standing_crew(3).tap { _1.run("#{maker}; @whole = make([1, 2, 3, 4]); nil") }
        crew.run("@work = comm.all_reduce(@whole[2..3], async: true); make([1]).resize!(100); @whole[0..0].set!; nil", on: [0])
        expect(crew.try("@whole[0..0].resize!(100_000)", on: [0])).to match([have_raised("Error", /collective is using/)])
        crew.run("comm.all_reduce(@whole[2..3]); nil", on: [1, 2])
        expect(crew.run("@work.wait; @whole.to_a", on: [0])).to eq([[1, 2, 9, 12]])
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
