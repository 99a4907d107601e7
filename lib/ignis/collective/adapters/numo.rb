# frozen_string_literal: true

module Ignis
  module Collective
    module Adapters
      # The arrays of numo-narray and of numo-narray-alt.
      class Numo
        CLASSES = { float64: :DFloat, float32: :SFloat, int64: :Int64, int32: :Int32, int16: :Int16, int8: :Int8,
                    uint64: :UInt64, uint32: :UInt32, uint16: :UInt16, uint8: :UInt8, complex128: :DComplex,
                    complex64: :SComplex }.freeze

        def memory(array, access)
          @guard ||= library::NArray.prepend(Guard.new(%i[free store_binary marshal_load]) { memory(_1, :read) })
          dtype = dtype_of(array)
          # The library aborts if it is asked whether a view of no dimensions is contiguous.
          refuse(array, "is not contiguous", "dup") unless array.shape.empty? || array.empty? || array.contiguous?
          refuse(array, "is byte-swapped", "to_host") if array.byte_swapped?
          { address: address_of(array, access), nbytes: array.byte_size, dtype:, device: }
        end

        def shape(array) = array.shape

        def empty(shape, dtype, device)
          library.const_get(CLASSES[dtype]).new(shape).allocate if CLASSES.key?(dtype) && holds?(device)
        end

        private

        def library = ::Numo
        def device = :cpu
        def holds?(device) = device == :cpu
        def pointer(array, writes) = Native.numo_address(array, writes)

        def dtype_of(array)
          @dtypes ||= CLASSES.to_h { |dtype, name| [library.const_get(name), dtype] }
          @dtypes[array.class] || @dtypes.find { |kind, _| array.is_a?(kind) }&.last ||
            refuse(array, "has no dtype here", "cast_to(#{library}::#{array.is_a?(library::Bit) ? "UInt8" : "DFloat"})")
        end

        # Even a reader asks to write, so that the array stops borrowing a String which it may let go of later.
        def address_of(array, access)
          pointer(array, true)
        rescue RuntimeError => e
          return address_of_frozen(array, access) if e.message.include?("frozen")
          raise unless e.message.include?("unallocated")

          array.allocate if access == :write
          address_for_reading(array)
        end

        def address_of_frozen(array, access)
          return address_for_reading(array) if access == :read

          raise FrozenError, "can't write to a frozen #{array.class} or a view of one; pass a writable copy"
        end

        def address_for_reading(array)
          pointer(array, false)
        rescue RuntimeError => e
          raise unless e.message.include?("unallocated")

          raise ArgumentError, "The #{array.class} has no elements: it is new or freed. Fill it, or make it with zeros."
        end

        def refuse(array, fault, cure)
          raise ArgumentError, "The #{array.class} #{fault}. Pass array.#{cure}, which is a copy."
        end
      end
    end
  end
end
