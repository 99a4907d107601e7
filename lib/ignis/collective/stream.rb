# frozen_string_literal: true

module Ignis
  module Collective
    # A queue of GPU work. A call that is given one returns at once, and its result is ready when the stream
    # is. It is ordered with the default stream. On +:cpu+ nothing is ever queued, so that one script can
    # serve both kinds of rank.
    #
    # The extension defines +device+, +handle+ (the CUstream, as an Integer), <tt>completed?</tt>,
    # <tt>destroy!</tt> and <tt>destroyed?</tt>.
    class Stream
      private_class_method :create

      # +device+ is a GPU id or +:cpu+. The default is GPU 0 if there is one.
      def self.new(device: Native.gpu_count.zero? ? :cpu : 0) = create(device)

      # Waits for all that is queued, and raises if a call on this stream has failed since it returned.
      def synchronize
        wait
        self
      end

      # Records what the block queues on this stream, without running it. Returns a {Graph} that runs it.
      def capture
        raise ArgumentError, "capture needs a block that queues work on the Stream" unless block_given?

        began = false
        Thread.handle_interrupt(Object => :never) { began = begin_capture.nil? }
        tensors = CapturedTensors.record { yield self }
        Graph.__send__(:new, end_capture, self, tensors)
      ensure
        discard_capture if began
      end

      # The handle, for a C function. It keeps the Stream alive.
      def to_ptr = Tensor.pointer_to(handle, 0).tap { |pointer| pointer.instance_variable_set(:@stream, self) }
      alias ptr to_ptr

      def inspect = "#<#{self.class} device=#{device.inspect}#{" destroyed" if destroyed?}>"
      alias to_s inspect

      private

      # If the block has raised, its error is the one that says why.
      def discard_capture
        end_capture&.destroy
      rescue Error
        nil
      end
    end
  end
end
