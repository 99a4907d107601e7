# frozen_string_literal: true

module Ignis
  module Collective
    module Adapters
      # Cumo's arrays: Numo's methods over managed GPU memory, produced on the default stream.
      class Cumo < Numo
        def empty(shape, dtype, device)
          return unless holds?(device)

          runtime = library::CUDA::Runtime
          before = runtime.cudaGetDevice
          runtime.cudaSetDevice(device)
          super
        ensure
          runtime.cudaSetDevice(before) if before
        end

        private

        def library = ::Cumo
        def device = nil
        def holds?(device) = device != :cpu
        def pointer(array, writes) = Native.cumo_address(array, writes)
      end
    end
  end
end
