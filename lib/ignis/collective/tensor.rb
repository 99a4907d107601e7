# frozen_string_literal: true

require_relative "captured_tensors"
require_relative "pointers"

module Ignis
  module Collective
    # Says what other libraries' tensors and streams are. The extension knows only Buffers, Strings and
    # Streams by itself, and asks here about everything else.
    module Tensor
      extend Pointers

      POINTER_METHODS = %i[device_ffi_ptr device_ptr data_ptr ptr].freeze
      SIZE_METHODS = %i[nbytes size_bytes byte_size].freeze
      STREAM_METHODS = %i[ptr handle to_ptr].freeze
      MEMORY_KEYS = %i[address nbytes dtype device read_only].freeze

      # Mixed into the pointers that Buffer#to_ptr makes.
      module Backed
        attr_reader :ignis_buffer

        def ignis_hold(buffer, lease)
          @ignis_buffer = buffer
          @ignis_lease = lease
          self
        end
      end

      # What the extension is told of an object: its +kind+ of memory, the +owner+ of that, and for a pointer the rest.
      # It is a tensor itself, about which nothing more is asked. With +reports_write+, the extension passes the object
      # to Tensor.written once a call has written it.
      Described = Struct.new(:kind, :owner, :address, :nbytes, :dtype, :reports_write)

      class << self
        # +sized+ says that the call knows the size, so that a raw pointer will do. +access+ is for adapters.
        def describe(object, sized, access)
          raise ArgumentError, "cannot determine byte size of BasicObject" unless Object === object # rubocop:disable Style/CaseEquality

          adapter = Adapters.of(object)
          return describe_plain(object, sized) unless adapter

          memory = adapter.memory(object, access)
          described = object.equal?(memory) ? describe_plain(object, sized) : describe_adapted(object, memory, access)
          described.reports_write = access != :read && adapter.respond_to?(:written)
          CapturedTensors.current&.add(object, described)
          described
        end

        def written(object)
          adapter = Adapters.of(object)
          adapter.written(object) if adapter.respond_to?(:written)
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

        def describe_plain(object, sized)
          case (kind = kind_of_memory(object))
          when :buffer then Described.new(:tensor, object.ignis_buffer, 0)
          when :pointer then describe_pointer(object, sized)
          when :duck then describe_duck(object, sized)
          else Described.new(kind, object, 0)
          end
        end

        def describe_adapted(object, memory, access)
          return Described.new(:tensor, memory, 0) if memory && !memory.is_a?(Hash)

          check_answer(object, memory)
          if memory[:read_only] && access != :read
            raise FrozenError, "can't write to a read-only #{object.class}; pass a writable copy"
          end

          kind = memory[:device] == :cpu ? :on_host : :adapted
          Described.new(kind, object, memory[:address], memory[:nbytes], memory[:dtype])
        end

        def check_answer(object, memory)
          return if memory && memory[:address].is_a?(Integer) && memory[:address] >= 0 && memory[:nbytes] &&
                    (memory.keys - MEMORY_KEYS).empty?

          raise ArgumentError, "The adapter of #{object.class} gave #{memory.inspect}. It must give address: and " \
                               "nbytes:, and may give dtype:, device: and read_only:."
        end

        def describe_pointer(pointer, sized)
          nbytes = extent_of(pointer)
          raise ArgumentError, "cannot determine byte size of #{pointer.class}" unless nbytes || sized

          Described.new(*owner_of(pointer), address_of(pointer), nbytes)
        end

        def describe_duck(object, sized)
          nbytes = first_answer(object, SIZE_METHODS)
          raise ArgumentError, "cannot determine byte size of #{object.class}" unless nbytes || sized

          if object.respond_to?(:contiguous?) && !object.contiguous?
            raise ArgumentError, "The #{object.class} is not contiguous: it is a strided view. Pass a contiguous copy."
          end

          pointer = pointer_of(object, nbytes)
          dtype = first_answer(object, [:dtype])&.to_s&.to_sym
          Described.new(*owner_of(pointer), address_of(pointer), nbytes || extent_of(pointer), dtype)
        end

        def pointer_of(object, nbytes)
          pointer = first_answer(object, POINTER_METHODS) || (0 if nbytes.eql?(0))
          pointer = pointer.address if pointer.is_a?(Buffer)
          unless pointer?(pointer)
            raise ArgumentError, "cannot determine the address of #{object.class}: it is no tensor, is freed, " \
                                 "or none of #{POINTER_METHODS.join(", ")} gives an FFI or Fiddle pointer or an Integer"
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
      end
    end
    private_constant :Tensor
  end
end
