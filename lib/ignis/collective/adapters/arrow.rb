# frozen_string_literal: true

module Ignis
  module Collective
    module Adapters
      # red-arrow's arrays, which are read-only. Their own MemoryView would pass off nulls and packed bits as numbers,
      # and starts at the wrong byte in a slice, so this goes through that of their buffer.
      class Arrow
        DTYPES = { "double" => :float64, "float" => :float32, "halffloat" => :float16,
                   **%w[int uint].product([8, 16, 32, 64]).to_h { |parts| [parts.join, parts.join.to_sym] } }.freeze

        def memory(array, access)
          if access != :read
            raise FrozenError, "can't write to a read-only #{array.class}; pass a Buffer with its values"
          end
          return array.data if array.is_a?(::Arrow::Column)
          return only_chunk(array) if array.is_a?(::Arrow::ChunkedArray)

          dtype = DTYPES.fetch(array.value_data_type.name) do |name|
            raise ArgumentError, "An Arrow array of #{name} has no dtype here. Pass array.cast(:double), a copy."
          end
          raise ArgumentError, "The #{array.class} has #{array.n_nulls} nulls. Fill or drop them." if array.n_nulls != 0
          return { address: 0, nbytes: 0, dtype:, read_only: true } if array.length.zero?

          nbytes = (array.offset + array.length) * Native::ELEMENT_SIZES.fetch(dtype)
          Buffer.wrap(array.data_buffer, dtype:, nbytes:).slice(array.offset, array.length)
        end

        private

        def only_chunk(array)
          return array.chunks.first if array.n_chunks == 1

          raise ArgumentError, "The Arrow column is in #{array.n_chunks} chunks. Pass chunked_array.pack, a copy."
        end
      end
    end
  end
end
