# frozen_string_literal: true

module Ignis
  module Collective
    # Checks lists of GPU ids.
    module GpuIds
      class << self
        def all = Array.new(Native.gpu_count) { |id| id }

        # A frozen copy of ids that this machine has.
        def check(ids)
          Native.check_gpu_ids(integers(ids))
          ids.dup.freeze
        end

        # A frozen copy of ids that some machine could have.
        def shape(ids)
          raise ArgumentError, "Invalid GPU IDs: #{ids.select(&:negative?)}" if integers(ids).any?(&:negative?)

          ids.dup.freeze
        end

        private

        def integers(ids)
          return ids if ids.is_a?(Array) && ids.all? { |id| id.is_a?(Integer) && id.bit_length < 32 }

          raise ArgumentError, "Invalid GPU IDs: #{ids.inspect}. Give an Array of Integers, such as [0, 1]."
        end
      end
    end
    private_constant :GpuIds
  end
end
