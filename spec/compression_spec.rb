# frozen_string_literal: true

# DataParallel's own specs need Torch.rb. These check what its compress: rests on wherever they run.
RSpec.describe "Compressing to bfloat16" do
  let(:native) { C.const_get(:Native) }

  Helpers::MODES.values_at(0, 2).each do |mode|
    it "rounds many tensors to nearest even, and widens them back, with #{mode.name}", :memcheck, **mode.metadata do
      device = communicator(1).device
      codes = Reference.codes(:float32, Random.new(1)) + [0x3f808000, 0x3f818000, 0x7f7fffff, 0x7f800001]
      sizes = [*0..130, 2049, 70_000]
      whole = C::Buffer.from_binary(codes.cycle.first(sizes.sum).pack("L*"), device:)
      tensors = sizes.each_index.map { whole.slice(sizes.first(_1).sum, sizes[_1]) }
      packed = C::Buffer.empty(sizes.sum, dtype: :bfloat16, device:)
      rounded = Reference.exact(codes.map { Reference::FLOATS[:bfloat16].round(Reference.decode(_1, :float32)) })
      [true, false].each { |narrows| native.convert(packed, tensors, narrows) }
      expect([packed, whole].map { Reference.exact(_1.to_a) == rounded.cycle.first(sizes.sum) }).to eq([true, true])
    end
  end
end
