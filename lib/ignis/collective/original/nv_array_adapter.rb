# frozen_string_literal: true

module Ignis
  module Collective
    # The original gem's checks on tensors.
    module NvArrayAdapter
      DTYPE_CUDA_CODES = %i[float32 float64 float16 bfloat16 int32 int64 int16 int8 uint8 uint32 uint64]
                         .each_with_index.to_h.freeze
      DTYPE_SIZES = Native::ELEMENT_SIZES.slice(*DTYPE_CUDA_CODES.keys).freeze

      class << self
        # Whether all have the source's dtype and size, and its shape where both tell one.
        def broadcast_compatible?(src_tensor, dst_tensors)
          source, *targets = views([src_tensor, *list(dst_tensors)])
          shapes = [src_tensor, *dst_tensors].select { _1.respond_to?(:shape) }.map(&:shape)
          targets.all? { |target| [target.dtype, target.size] == [source.dtype, source.size] } && shapes.uniq.size < 2
        end

        # The tensors as +:buffers+, their +:sizes+ in bytes, their +:devices+, and their one +:dtype+.
        def buffer_info(tensors)
          buffers = views(list(tensors))
          dtypes = buffers.map(&:dtype).uniq
          raise ArgumentError, "Unequal dtypes: #{dtypes.join(", ")}" if dtypes.size > 1

          { buffers:, sizes: buffers.map(&:nbytes), devices: buffers.map(&:device), dtype: dtypes.first }
        end

        private

        def list(tensors)
          tensors.is_a?(Array) ? tensors : raise(ArgumentError, "Expected an Array of tensors, got #{tensors.class}")
        end

        def views(tensors) = tensors.map { |tensor| Buffer.wrap(tensor) }
      end
    end
  end
end

Ignis::Collective.const_get(:Blockless).cover(Ignis::Collective::NvArrayAdapter)
