# frozen_string_literal: true

module Ignis
  module Collective
    module Transport
      # For the transports that let another process on this host map a tensor. You carry the handle there.
      module Handles
        attr_reader :exported_handle

        def initialize(**)
          super
          @exported = {}
          @imported = []
          @exported_handle = nil
        end

        def estimated_bandwidth = IPCTransport::BANDWIDTH_GBS
        def estimated_latency = IPCTransport::LATENCY_US

        # A binary String. The tensor is kept alive until #destroy!. A raw pointer stands for all the rest of its
        # allocation.
        def export_handle(device_ptr)
          @exported_handle = Native.export(device_ptr, raw?(device_ptr)).freeze
          @exported[@exported_handle] = device_ptr
          @exported_handle
        end

        # A Buffer on the exporter's memory. Peer access is turned on as needed, whatever the +flags+.
        def import_handle(handle_bytes, flags: 1) # rubocop:disable Lint/UnusedMethodArgument
          raise ArgumentError, "A handle is a String, got #{handle_bytes.class}" unless handle_bytes.is_a?(String)

          mapped = Native.import(handle_bytes, dst_device)
          mapped = own_view(handle_bytes, *mapped) if mapped.is_a?(Array)
          mapped.tap { @imported << mapped }
        end

        def recv_with_handle(handle_bytes) = import_handle(handle_bytes)

        def close_imported_handle(mapped_ptr)
          index = @imported.index { _1.equal?(mapped_ptr) } || index_at(mapped_ptr)
          raise ArgumentError, "#{mapped_ptr.inspect} is not a mapping that this transport has open" unless index

          @imported.delete_at(index).free
          nil
        end

        # Exports +size+ bytes, once +stream+ has run. Returns the handle.
        def send_async(buffer, size, stream = nil)
          view = Common.view(buffer, size, nil)
          Common.communicator([view]).barrier(stream:)
          export_handle(view)
        end

        # Copies +size+ bytes of what this transport last exported into +buffer+, and returns that.
        def recv_async(buffer, size, stream = nil)
          source = @exported.fetch(exported_handle) do
            raise TransportError, "Nothing has been exported. Give another process's handle to recv_with_handle."
          end
          Common.copy(Common.view(buffer, size), Common.view(source, size), stream)
          buffer
        end

        # Closes what has been imported, and lets go of what has been exported.
        def destroy!
          @imported.each(&:free).clear
          @exported.clear
          @exported_handle = nil
          super
        end

        private

        # A view of the tensor itself keeps that alive, and knows when it is freed.
        def own_view(handle, address, nbytes, dtype) = Common.view(@exported.fetch(handle.b, address), nbytes, dtype)

        # Whether it tells no size.
        def raw?(tensor)
          Buffer.wrap(tensor, dtype: :uint8)
          false
        rescue ArgumentError => e
          e.message.start_with?("cannot determine byte size") or raise
        end

        def index_at(pointer)
          view = Common.view(pointer, 0)
          @imported.index { |mapped| !mapped.freed? && Common.distance(mapped, view).zero? }
        end
      end
    end
  end
end
