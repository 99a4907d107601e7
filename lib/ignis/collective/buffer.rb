# frozen_string_literal: true

module Ignis
  module Collective
    # A flat array of one dtype, on a GPU or in host memory.
    #
    # The extension defines +size+ (in elements), +nbytes+, +dtype+, +device+, +address+,
    # <tt>slice(offset, count)</tt>, +free+ and <tt>freed?</tt>. On a GPU, reading and writing come after
    # whatever is queued on the default stream and on any {Stream}, and are done when they return.
    class Buffer
      INSPECTED = 6
      private_constant :INSPECTED

      class << self
        undef_method :new

        # A Buffer of the given numbers. A float dtype rounds them; an integer dtype takes only what it holds.
        def from(values, dtype: :float32, device: :cpu)
          raise ArgumentError, "Expected an Array of numbers, got #{values.class}" unless values.respond_to?(:to_ary)

          from_binary(Native.encode(values.to_ary, dtype), dtype:, device:)
        end

        # A Buffer whose elements are whatever its memory last held.
        def empty(size, dtype: :float32, device: :cpu) = Native.allocate_buffer(size, dtype, device)

        def zeros(size, dtype: :float32, device: :cpu) = empty(size, dtype:, device:).fill(0)

        # A copy of a String's bytes, read in this machine's byte order.
        def from_binary(string, dtype: :float32, device: :cpu)
          raise ArgumentError, "Expected a String, got #{string.class}" unless string.is_a?(String)

          empty(wrap(string, dtype:).size, dtype:, device:).copy_from(string)
        end

        # A view of any tensor, which it keeps alive. +dtype+ reinterprets the bytes. +nbytes+ takes only the
        # first so many, and is needed for a raw pointer.
        def wrap(object, dtype: nil, nbytes: nil) = Native.borrow(object, dtype, nbytes, :float32)
      end

      alias length size

      def to_a = Native.decode(to_binary, dtype)

      # A copy on +device+, even if that is where this Buffer is.
      def to(device) = Buffer.empty(size, dtype:, device:).copy_from(self)

      def dup = to(device)
      def clone(freeze: nil) = freeze || (freeze.nil? && frozen?) ? dup.freeze : dup

      def fill(value)
        fill_with(Native.encode([value], dtype))
        self
      end

      # Overwrites every element, from an Array of as many numbers or a tensor of the same size on any device.
      def copy_from(source)
        if source.is_a?(Array)
          raise ArgumentError, "Cannot copy #{source.size} numbers into a Buffer of #{size}" if source.size != size

          source = Native.encode(source, dtype)
        end
        Native.copy(self, source)
        self
      end

      # A pointer that keeps this Buffer alive: FFI's if that gem is loaded, else Fiddle's. Ruby cannot read
      # through one to a GPU.
      def to_ptr
        Tensor.pointer_to(address, nbytes).extend(Tensor::Backed).ignis_hold(self, (lease if device == :cpu))
      end

      def null? = freed? || Native.address_of(self).zero?

      def inspect = "#<#{self.class} #{dtype}[#{size}] device=#{device.inspect} #{preview}>"
      alias to_s inspect

      private

      def preview
        return "freed" if freed?

        "[#{[*slice(0, [size, INSPECTED].min).to_a, *("..." if size > INSPECTED)].join(", ")}]"
      rescue ArgumentError, Error
        "unusable"
      end
    end
  end
end
