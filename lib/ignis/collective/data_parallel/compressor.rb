# frozen_string_literal: true

module Ignis
  module Collective
    class DataParallel
      # Holds each local rank's float32 gradients as one bfloat16 Buffer, which other processes can map.
      class Compressor
        def initialize
          @packed = []
        end

        # +lists+ has an Array of tensors a local rank. Returns the Buffers.
        def narrow(lists, devices)
          count = lists.first.sum(&:nbytes) / 4
          unless @packed.first&.size == count && @packed.map(&:device) == devices
            @packed.each(&:free).clear
            @packed = devices.map { |device| Buffer.empty(count, dtype: :bfloat16, device:) }
          end
          @packed.each.with_index { |buffer, index| Native.convert(buffer, lists[index], true) }
        end

        def widen(lists) = @packed.zip(lists) { |buffer, tensors| Native.convert(buffer, tensors, false) }
      end
      private_constant :Compressor
    end
  end
end
