# frozen_string_literal: true

module Ignis
  module Collective
    # Raw pointers: FFI's, Fiddle's and Integers. Neither library need be loaded.
    module Pointers
      ADDRESSES = (0...(2**64))

      # FFI's pointer class if the program has loaded it, else Fiddle's.
      def pointer_to(address, nbytes)
        return ::FFI::Pointer.new(address).slice(0, nbytes) if defined?(::FFI::Pointer)

        require "fiddle"
        ::Fiddle::Pointer.new(address, nbytes)
      rescue LoadError
        raise Error, "to_ptr needs the ffi or the fiddle gem. Require one, or use the address, which is an Integer."
      end

      private

      def pointer?(object) = object.is_a?(Integer) || ffi?(object) || fiddle?(object)
      def ffi?(object) = defined?(::FFI::Pointer) ? object.is_a?(::FFI::Pointer) : false
      def fiddle?(object) = defined?(::Fiddle::Pointer) ? object.is_a?(::Fiddle::Pointer) : false

      # FFI marks an unknown size as the largest long, less any offset added since; Fiddle, as 0 or less.
      def extent_of(pointer)
        return if pointer.is_a?(Integer)

        pointer.size if pointer.size.between?(ffi?(pointer) ? 0 : 1, 2**62)
      end

      def address_of(pointer)
        raise ArgumentError, "The Fiddle::Pointer has been freed" if fiddle?(pointer) && pointer.freed?
        raise ArgumentError, "#{pointer.to_i} is not an address" unless ADDRESSES.cover?(pointer.to_i)

        pointer.to_i
      end
    end
    private_constant :Pointers
  end
end
