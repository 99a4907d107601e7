# frozen_string_literal: true

module Ignis
  module Collective
    module CLI
      module Bench
        # Memory as another library would have it: a String on the host, and the driver's plain kind on a GPU.
        class Foreign
          # +tensor+ is the String itself, if there is one.
          attr_reader :buffer, :tensor

          # Calls a function of the driver whose arguments are all whole numbers.
          def self.driver(name, *arguments)
            types = arguments.map { Fiddle::TYPE_SIZE_T }
            library = Fiddle.dlopen(Native.hip_library || "libcuda.so.1")
            status = Fiddle::Function.new(library[name], types, Fiddle::TYPE_INT).call(*arguments)
            raise DeviceError, "#{name} failed with error #{status}" unless status.zero?
          end

          def initialize(size, dtype:, device:)
            bytes = size * Native::ELEMENT_SIZES.fetch(dtype)
            @address = device == :cpu || bytes.zero? ? nil : allocate(bytes, device)
            memory = bytes.zero? ? Buffer.empty(0, dtype:, device:) : @address || ("\0".b * bytes)
            @buffer = Buffer.wrap(memory, dtype:, nbytes: bytes)
            @tensor = memory.is_a?(String) ? memory : buffer
          end

          def free
            buffer.free
            Foreign.driver(Native.hip_library ? "hipFree" : "cuMemFree_v2", @address) if @address
            nil
          end

          private

          def allocate(bytes, device)
            require "fiddle"
            Native.make_current(device)
            result = Fiddle::Pointer.malloc(8, Fiddle::RUBY_FREE)
            Foreign.driver(Native.hip_library ? "hipMalloc" : "cuMemAlloc_v2", result.to_i, bytes)
            result[0, 8].unpack1("Q")
          end
        end
      end
    end
  end
end
