# frozen_string_literal: true

module Ignis
  module Collective
    # The other libraries' tensors in a Graph. A replay goes by their addresses and asks no adapter, so this checks
    # that their memory has not moved, and tells the adapters of those that it writes.
    class CapturedTensors
      class << self
        # Returns those that the block's calls use.
        def record
          outer = current
          Thread.current.thread_variable_set(:ignis_captured_tensors, new)
          yield
          current
        ensure
          Thread.current.thread_variable_set(:ignis_captured_tensors, outer)
        end

        def current = Thread.current.thread_variable_get(:ignis_captured_tensors)
      end

      def initialize
        @places = {}.compare_by_identity
        @written = {}.compare_by_identity
      end

      def add(tensor, described)
        @places[tensor] = described if described.kind == :adapted
        @written[tensor] = true if described.reports_write
      end

      def check_in_place
        @places.each do |tensor, captured|
          now = Tensor.describe(tensor, true, :read)
          next if now.address == captured.address && now.nbytes >= captured.nbytes

          raise ArgumentError, "A #{tensor.class} in the Graph has been freed or resized. Capture the Graph again."
        end
      end

      def report_writes = @written.each_key { |tensor| Tensor.written(tensor) }
      def clear = [@places, @written].each(&:clear)
    end
    private_constant :CapturedTensors
  end
end
