# frozen_string_literal: true

module Ignis
  module Collective
    # Checks lists of GPU ids.
    module GpuIds
      class << self
        def all = Array.new(Native.gpu_count) { |id| id }

        # A frozen copy of ids that this machine has.
        def check(ids) = integers(ids).tap { |numbers| Native.check_gpu_ids(numbers) }

        # A frozen copy of ids that some machine could have.
        def shape(ids)
          numbers = integers(ids)
          raise ArgumentError, "Invalid GPU IDs: #{numbers.select(&:negative?)}" if numbers.any?(&:negative?)

          numbers
        end

        private

        def integers(ids)
          numbers = ids.map { |id| DeviceNames.resolve(id) }.freeze if ids.is_a?(Array)
          return numbers if numbers&.all? { |id| id.is_a?(Integer) && id.bit_length < 32 }

          raise ArgumentError, "Invalid GPU IDs: #{ids.inspect}. Give an Array, such as [0, 1] or [\"cuda:0\"]."
        end
      end
    end
    private_constant :GpuIds
  end
end
