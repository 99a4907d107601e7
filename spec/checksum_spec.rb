# frozen_string_literal: true

RSpec.describe "The checksum by which DataParallel compares parameters" do
  { "on the host" => [:cpu, {}], "on a GPU" => [0, { gpus: 1 }] }.each do |where, (device, metadata)|
    context where, **metadata do
      define_method(:upload) { |bytes| C::Buffer.from_binary(bytes, dtype: :uint8, device:) }

      def checksum(tensors) = C.const_get(:Native).checksum(tensors)

      # For each list of Strings, the first list with the same checksum.
      def classes(lists)
        sums = lists.map { |list| checksum(list.map { upload(_1) }) }
        sums.map { sums.index(_1) }
      end

      it "changes with any byte, and with the order of tensors and of their parts" do
        random = Random.new(3)
        parts = Array.new(5) { random.bytes(1 << 20) }
        whole = parts.join << "end"
        flipped = [0, 1 << 20, 3_000_001, whole.size - 1].map { |place| [whole.dup.tap { _1.setbyte(place, _1.getbyte(place) ^ 128) }] }
        lists = [[whole], [whole.dup], *flipped, ["#{parts.rotate.join}end"], %w[ab cd], %w[cd ab]]
        expect(classes(lists)).to eq([0, 0, *2..8])
      end

      it "changes with a swap of two elements, and with every sign" do
        [7, 40_000].product(%w[e* E*]) do |count, format|
          numbers = Array.new(count) { (_1 % 97) + 1 }
          swapped = [2, 4, 2048 % count].map { |other| numbers.dup.tap { _1[0], _1[other] = _1[other], _1[0] } }.uniq
          lists = [numbers, *swapped, numbers.map(&:-@)].map { [_1.pack(format)] }
          expect(classes(lists)).to eq([*0...lists.size])
        end
      end

      it "reads every one of many tensors, and passes over empty ones" do
        list = Array.new(170) { |index| index.to_s * 3 }
        changed = [0, 159, 160, 169].map { |index| list.dup.tap { _1[index] = "x" * _1[index].size } }
        expect(classes([list, ["", *list, ""], *changed])).to eq([0, 0, *2..5])
      end

      it "is the same at any alignment", needs: :ffi do
        bytes = Random.new(4).bytes(20_003)
        buffers = [0, 1, 4, 8].to_h { |lead| [lead, upload(("\0" * lead) + bytes)] }
        sums = buffers.map { |lead, buffer| checksum([C::Buffer.wrap(buffer.to_ptr + lead, dtype: :uint8, nbytes: bytes.size)]) }
        expect(sums.uniq.size).to eq(1)
      end
    end
  end
end
