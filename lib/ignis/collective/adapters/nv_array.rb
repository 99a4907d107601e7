# frozen_string_literal: true

module Ignis
  module Collective
    module Adapters
      # Ignis::NvArray and Ignis::Shared::NvArray. They give a pointer and a size as any object may, but the
      # first can also be on the host, where it has no pointer to give.
      class NvArray
        def memory(array, _access)
          return array unless array.respond_to?(:device_memory) && array.device_memory.nil? && array.nbytes.positive?

          raise ArgumentError, "The #{array.class} has no memory on a GPU. Move it to its rank's device first."
        end
      end
    end
  end
end
