# frozen_string_literal: true

module Ignis
  module Collective
    class Replicas
      # One word for the bits of many Torch tensors on one device. It reads them where they are.
      module Checksum
        def self.of(tensors)
          dense = tensors.map { |tensor| tensor.contiguous? ? tensor : tensor.data.contiguous }
          word = Native.checksum(dense).to_s(36)
          dense.zip(tensors) { |copy, tensor| copy.set! unless copy.equal?(tensor) }
          word
        end
      end
    end
  end
end
