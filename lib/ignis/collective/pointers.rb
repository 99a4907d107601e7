# frozen_string_literal: true

module Ignis
  module Collective
    # Raw pointers: FFI's, Fiddle's and Integers. Neither library need be loaded.
    module Pointers
      ADDRESSES = (0...(2**64))

      # Prepended to FFI::AutoPointer, whose releaser may be any code.
      module KeptInCalls
        def free
          return super unless Native.locked?(self)

          raise Error, "can't free a #{self.class} while a collective is using its memory; wait for that first"
        end
      end

      # FFI's pointer class if the program has loaded it, else Fiddle's.
      def pointer_to(address, nbytes)
        return ::FFI::Pointer.new(address).slice(0, nbytes) if defined?(::FFI::Pointer)

        TrapSafe.load_library("fiddle")
        ::Fiddle::Pointer.new(address, nbytes)
      rescue LoadError
        raise Error, "to_ptr needs the ffi or the fiddle gem. Require one, or use the address, which is an Integer."
      end

      private

      def pointer?(object) = object.is_a?(Integer) || ffi?(object) || fiddle?(object)

      # The extension reads these objects' structs, so their own answers to is_a? do not count.
      # rubocop:disable Style/CaseEquality
      def ffi?(object) = defined?(::FFI::Pointer) ? ::FFI::Pointer === object : false
      def fiddle?(object) = defined?(::Fiddle::Pointer) ? ::Fiddle::Pointer === object : false
      # rubocop:enable Style/CaseEquality

      # The kind of the pointer that could free this one's memory, and that pointer. A slice leads to its whole.
      def owner_of(pointer)
        return [:fiddle, pointer] if fiddle?(pointer)

        owner = pointer
        while ffi?(owner)
          case owner
          when ::FFI::MemoryPointer then return [:ffi_memory, owner]
          when ::FFI::AutoPointer then return [:ffi_auto, kept_in_calls(owner)]
          else owner = Native.ffi_parent(owner)
          end
        end
        [:pointer, pointer]
      end

      def kept_in_calls(pointer)
        releaser = pointer.instance_variable_get(:@releaser)
        is_freed = releaser.instance_variable_defined?(:@ptr) && releaser.instance_variable_get(:@ptr).nil?
        raise ArgumentError, "The FFI::AutoPointer has been freed" if is_freed

        ::FFI::AutoPointer.prepend(KeptInCalls) unless pointer.is_a?(KeptInCalls)
        pointer
      end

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
