# frozen_string_literal: true

module Ignis
  module Collective
    # A call that was made with <tt>async: true</tt>. It goes on without any Ruby thread, and keeps its tensors
    # alive whether or not this handle is kept.
    class Work
      private_class_method :new

      # The block turns the Buffers that the call has made into its value. +channels+ are as in FiberRaces.
      def initialize(native, engine, channels, &result)
        @native = native
        @engine = engine
        @channels = channels
        @result = result
        @values = []
        @lock = Mutex.new
      end

      # Whether the call has ended, even if it has failed.
      def done? = @native.done?

      # Waits for the call, and raises if it has failed. If this wait is interrupted, the call goes on.
      def wait
        FiberRaces.watch(@engine, @channels) { @native.wait }
        self
      end

      # Waits, and returns what the call returns without +async+.
      def value
        wait
        # The Buffers can be taken only once, so no other thread's exception may come between that and storing them.
        Thread.handle_interrupt(Object => :never) do
          TrapSafe.synchronize(@lock, "Work") { @values << @result.call(@native.take) if @values.empty? }
        end
        @values.first
      end

      def inspect
        "#<#{self.class} #{done? ? "done" : "pending"}>"
      rescue CommunicatorError
        "#<#{self.class} unusable>"
      end
      alias to_s inspect
    end
  end
end
