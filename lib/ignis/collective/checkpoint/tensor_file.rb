# frozen_string_literal: true

module Ignis
  module Collective
    module Checkpoint
      # A safetensors file of Torch tensors. Their bytes pass through one small String, on the host or from a GPU.
      class TensorFile
        DTYPES = { float64: "F64", float32: "F32", float16: "F16", bfloat16: "BF16", int64: "I64", int32: "I32",
                   int16: "I16", int8: "I8", uint8: "U8", bool: "BOOL", complex64: "C64" }.freeze
        # The format lacks these, so they get a last dimension of two.
        AS_PAIRS = { complex128: "F64", complex32: "F16" }.freeze
        CHUNK = 2 << 20
        # The format's own limit.
        LARGEST_HEADER = 100_000_000
        # How many bytes are written before the system is asked to start on the disk.
        WRITE_BACK = 16 << 20

        Entry = Struct.new(:dtype, :shape, :offset, :nbytes)

        class << self
          # Writes tensors by name, and syncs. Returns the file's CRC-32.
          def write(path, tensors)
            tensors = tensors.sort_by { |name, tensor| [-tensor.element_size, name] }
            File.open(path, "wb") do |file|
              crc = put(file, header(tensors), 0)
              chunk = String.new
              tensors.each { |_, tensor| crc = put_tensor(file, tensor, chunk, crc) }
              file.fsync
              crc
            end
          end

          # Yields ranges of a flat tensor, each with its size in bytes.
          def each_chunk(flat)
            size = flat.element_size
            (0...flat.numel).step(CHUNK / size) do |first|
              count = [CHUNK / size, flat.numel - first].min
              yield flat.narrow(0, first, count), count * size
            end
          end

          private

          def header(tensors)
            offset = 0
            entries = tensors.map do |name, tensor|
              shape = AS_PAIRS.key?(tensor.dtype) ? [*tensor.shape, 2] : tensor.shape
              range = [offset, offset += tensor.numel * tensor.element_size]
              [name, AS_PAIRS[tensor.dtype] || DTYPES.fetch(tensor.dtype), shape, range]
            end
            text = Native.write_safetensors_header(entries).b
            text << (" " * (-text.bytesize % 8))
            [text.bytesize].pack("Q<") + text
          end

          def put_tensor(file, tensor, chunk, crc)
            each_chunk(tensor.detach.contiguous.view([-1])) do |part, nbytes|
              chunk.replace("\0".b * nbytes) unless chunk.bytesize == nbytes
              Native.copy(chunk, part)
              crc = put(file, chunk, crc)
            end
            crc
          end

          def put(file, bytes, crc)
            before = file.pos / WRITE_BACK
            file.write(bytes)
            file.advise(:dontneed, 0, file.pos) if file.pos / WRITE_BACK > before
            Zlib.crc32(bytes, crc)
          end
        end

        # By name.
        attr_reader :entries

        # Reads the header.
        def initialize(path)
          @path = path
          File.open(path, "rb") { |file| read_header(file) }
        rescue ArgumentError, EOFError => e
          raise CheckpointError, "#{path} is not a whole safetensors file: #{e.message}"
        end

        def crc32
          crc = 0
          chunk = String.new
          File.open(@path, "rb") { |file| crc = Zlib.crc32(chunk, crc) while file.read(CHUNK, chunk) }
          crc
        end

        # Fills a flat tensor from one of the file's, starting so many bytes into that.
        def fill(flat, name, skipped)
          chunk = String.new
          File.open(@path, "rb") do |file|
            file.seek(entries.fetch(name).offset + skipped)
            TensorFile.each_chunk(flat) { |part, nbytes| Native.copy(part, file.read(nbytes, chunk) || "") }
          end
        end

        def tensors
          entries.sort.to_h do |name, entry|
            dtype = DTYPES.key(entry.dtype)
            raise CheckpointError, "Torch.rb has no dtype for #{name}, which is of #{entry.dtype}" unless dtype

            tensor = Adapters::Torch.empty(entry.shape, dtype, "cpu")
            fill(tensor.view([-1]), name, 0)
            [name, tensor]
          end
        end

        private

        def read_header(file)
          length = file.pread(8, 0).unpack1("Q<") || file.size
          raise EOFError, "it starts with no header's length" if length > [file.size - 8, LARGEST_HEADER].min

          start = 8 + length
          @entries = Native.read_safetensors_header(file.pread(length, 8)).to_h do |name, dtype, shape, (first, last)|
            [name, Entry.new(dtype, shape, start + first, last - first)]
          end
          expected = start + entries.values.sum(&:nbytes)
          raise EOFError, "it has #{file.size} bytes, but its header needs #{expected}" if file.size != expected
        end
      end
      private_constant :TensorFile
    end
  end
end
