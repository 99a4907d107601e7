# frozen_string_literal: true

module Ignis
  module Collective
    class DataParallel
      # One word for the bits of many Torch tensors on one device. It reads them where they are.
      module Checksum
        # Odd, so that a change to the top bit of every element does not cancel out in a row's sum.
        WIDTH = 1021
        # Copying a smaller tensor to the host is faster than launching its sums.
        LARGE = 16 * WIDTH
        INTEGERS = { 1 => :uint8, 2 => :int16, 4 => :int32, 8 => :int64, 16 => :int64 }.freeze

        class << self
          def of(tensors)
            dense = tensors.map { |tensor| tensor.contiguous? ? tensor : tensor.data.contiguous }
            word = Native.checksum(dense.first&.cuda? ? condense(dense) : dense).to_s(36)
            dense.zip(tensors) { |copy, tensor| copy.set! unless copy.equal?(tensor) }
            word
          end

          # A few small tensors on the host that change when any of these does.
          def condense(tensors)
            parts = tensors.flat_map { |tensor| tensor.numel < LARGE ? [tensor.data] : sums_of(tensor.data) }
            parts.group_by(&:_dtype).values.map do |list|
              flat = ::Torch::NN.flatten_dense_tensors(list)
              flat.to("cpu", copy: true).tap { flat.set! }
            end
          end

          private

          # Takes the bits as a matrix of integers. A change to one element, or a swap of two, changes the sum of a row
          # or of a column. The sums wrap, so they are exact in any order.
          def sums_of(tensor)
            dtype = INTEGERS.fetch(tensor.element_size)
            integers = tensor.view([-1]).view(dtype)
            rows, left_over = integers.numel.divmod(WIDTH)
            matrix = integers.narrow(0, 0, rows * WIDTH).view([rows, WIDTH])
            [matrix.sum(0, dtype:), matrix.sum(1, dtype:), integers.narrow(0, rows * WIDTH, left_over)]
          end
        end
      end
      private_constant :Checksum
    end
  end
end
