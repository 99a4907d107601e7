# frozen_string_literal: true

module Ignis
  module Collective
    class DataParallel
      # How much this process's gradients count: one number, or an Array of one a local rank.
      class Weight
        CHANGED = "weight has changed since a backward through SyncBatchNorm, which has used it. Set it before that."

        attr_reader :value

        def initialize
          @value = 1
          @used = []
        end

        def value=(value)
          unless [value].flatten.all? { |one| one.is_a?(Numeric) && one.real? && one.finite? && one >= 0 }
            raise ArgumentError, "weight must be a finite number from 0 up, such as batch.size; got #{value.inspect}"
          end

          @value = value.dup.freeze
        end

        def of_ranks(count) = value.is_a?(Array) ? value.map(&:to_r) : [value.to_r] * count
        def use_in_backward = of_ranks(1).first.tap { |weight| @used |= [weight] }

        # Ends a step.
        def check_unchanged
          raise Error, CHANGED if @used.any? { |weight| weight != of_ranks(1).first }
        ensure
          forget_use
        end

        def forget_use = @used.clear
      end
      private_constant :Weight
    end
  end
end
