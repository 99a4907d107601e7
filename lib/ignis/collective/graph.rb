# frozen_string_literal: true

module Ignis
  module Collective
    # A CUDA graph from Stream#capture. It keeps its calls' tensors alive, and works on whatever they hold when
    # it is replayed.
    class Graph
      private_class_method :new

      # The Stream that captured it.
      attr_reader :stream

      def initialize(native, stream, tensors)
        @native = native
        @stream = stream
        @tensors = tensors
      end

      # Queues the captured work after the asynchronous calls so far, and returns without waiting for it.
      def replay(stream: @stream)
        @tensors.check_in_place
        @native.launch(stream)
        @tensors.report_writes
        self
      end

      # Lets go of the tensors once the replays that are queued have run. The GC does otherwise.
      def destroy!
        @tensors.clear
        @native.destroy
      end

      def destroyed? = @native.destroyed?

      def inspect = "#<#{self.class} device=#{stream.device}#{" destroyed" if destroyed?}>"
      alias to_s inspect
    end
  end
end
