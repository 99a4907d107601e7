# frozen_string_literal: true

module Ignis
  module Collective
    # Says what other libraries' tensors and streams are. The extension knows only Buffers, Strings and
    # Streams by itself, and asks here about everything else.
    module Tensor
      POINTER_METHODS = %i[device_ffi_ptr device_ptr data_ptr ptr].freeze
      SIZE_METHODS = %i[nbytes size_bytes byte_size].freeze
      STREAM_METHODS = %i[ptr handle to_ptr].freeze
      ADDRESSES = (0...(2**64))

      # Mixed into the pointers that Buffer#to_ptr makes.
      module Backed
        attr_reader :ignis_buffer

        def ignis_hold(buffer, lease)
          @ignis_buffer = buffer
          @ignis_lease = lease
          self
        end
      end

      class << self
        # Returns the kind of memory, the object that has it, and for a pointer its address, size and dtype.
        # +sized+ says that the call knows the size, so that a raw pointer will do.
        def describe(object, sized)
          raise ArgumentError, "cannot determine byte size of BasicObject" unless Object === object # rubocop:disable Style/CaseEquality

          kind = kind_of_memory(object)
          case kind
          when :buffer then [kind, object.ignis_buffer, 0, nil, nil]
          when :pointer then describe_pointer(object, sized)
          when :duck then describe_duck(object, sized)
          else [kind, object, 0, nil, nil]
          end
        end

        def stream_handle(stream)
          return 0 if stream.nil?
          return address_of(stream) if pointer?(stream)

          method = STREAM_METHODS.find { |name| stream.respond_to?(name) }
          handle = method && (stream.public_send(method) || 0)
          return address_of(handle) if pointer?(handle)

          raise ArgumentError, "Invalid stream: #{stream.class}. Give a Stream, a handle, or an object with ptr, " \
                               "handle or to_ptr."
        end

        # FFI's pointer class if the program has loaded it, else Fiddle's.
        def pointer_to(address, nbytes)
          return ::FFI::Pointer.new(address).slice(0, nbytes) if defined?(::FFI::Pointer)

          require "fiddle"
          ::Fiddle::Pointer.new(address, nbytes)
        end

        private

        # Pointers come first: a Fiddle::Pointer has a +ptr+ that means something else, and a MemoryView
        # that is always read-only.
        def kind_of_memory(object)
          return :buffer if object.is_a?(Backed)
          return :pointer if pointer?(object)
          return :io_buffer if object.is_a?(IO::Buffer)
          return :narray if defined?(::NArray) && object.is_a?(::NArray)
          return :duck if POINTER_METHODS.any? { |name| object.respond_to?(name) }

          Native.memory_view?(object) ? :memory_view : :duck
        end

        def pointer?(object) = object.is_a?(Integer) || ffi?(object) || fiddle?(object)
        def ffi?(object) = defined?(::FFI::Pointer) ? object.is_a?(::FFI::Pointer) : false
        def fiddle?(object) = defined?(::Fiddle::Pointer) ? object.is_a?(::Fiddle::Pointer) : false

        def describe_pointer(pointer, sized)
          nbytes = extent_of(pointer)
          raise ArgumentError, "cannot determine byte size of #{pointer.class}" unless nbytes || sized

          [:pointer, pointer, address_of(pointer), nbytes, nil]
        end

        def describe_duck(object, sized)
          nbytes = first_answer(object, SIZE_METHODS)
          raise ArgumentError, "cannot determine byte size of #{object.class}" unless nbytes || sized

          if object.respond_to?(:contiguous?) && !object.contiguous?
            raise ArgumentError, "The #{object.class} is not contiguous: it is a strided view. Pass a contiguous copy."
          end

          pointer = pointer_of(object, nbytes)
          dtype = first_answer(object, [:dtype])&.to_s&.to_sym
          [:pointer, pointer, address_of(pointer), nbytes || extent_of(pointer), dtype]
        end

        def pointer_of(object, nbytes)
          pointer = first_answer(object, POINTER_METHODS) || (0 if nbytes.eql?(0))
          pointer = pointer.address if pointer.is_a?(Buffer)
          unless pointer?(pointer)
            raise ArgumentError, "cannot determine the address of #{object.class}: it is freed, or none of " \
                                 "#{POINTER_METHODS.join(", ")} gives an FFI or Fiddle pointer or an Integer"
          end
          extent = extent_of(pointer)
          return pointer unless extent && nbytes.is_a?(Integer) && nbytes > extent

          raise ArgumentError, "The #{object.class} is said to hold #{nbytes} bytes, but its allocation is " \
                               "shorter: it ends after #{extent}"
        end

        def first_answer(object, methods)
          methods.each do |name|
            answer = object.public_send(name) if object.respond_to?(name)
            return answer if answer
          end
          nil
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
    end
    private_constant :Tensor
  end
end
