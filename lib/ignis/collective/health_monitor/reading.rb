# frozen_string_literal: true

module Ignis
  module Collective
    class HealthMonitor
      # One GPU's condition at one time. A figure is nil if the GPU does not report it.
      class Reading
        # After these, NVIDIA's Xid catalog asks for a reset, a reboot or service. After the others, the GPU goes on, or
        # only the program needs a restart. 109 is left out, since a program's own long kernel causes it.
        GRAVE_XIDS = [46, 48, 54, 62, 64, 74, 78, 79, 95, 110, 119, 120, 136, 140, 143, 151, 154, 155, 156, 158].freeze
        private_constant :GRAVE_XIDS
        private_class_method :new

        def self.take(gpu, previous)
          new(Native.gpu_health(gpu), nil, previous)
        rescue DeviceError => e
          new([], e.message, previous)
        end
        private_class_method :take

        # The temperatures are in degrees Celsius, and the memory in bytes. The ECC errors and each of the
        # +xid_errors+ are counted from this process's first reading. +problems+ explain the +status+.
        attr_reader :status, :problems, :temperature, :slowdown_temperature, :memory_free, :memory_total,
                    :ecc_corrected, :ecc_uncorrected, :xid_errors

        def initialize(figures, failure, previous)
          @temperature, @slowdown_temperature, memory, ecc_errors, xids = figures
          @memory_free, @memory_total = memory
          @ecc_corrected, @ecc_uncorrected = ecc_errors
          @xid_errors = xids&.to_h.freeze
          grave = [failure, *grave_problems].compact
          @problems = (grave + light_problems(previous&.xid_errors || {})).freeze
          @streak = grave.empty? ? 0 : (previous&.streak || 0) + 1
          @status = verdict
          freeze
        end

        def usable? = @streak.zero?

        def to_s
          figures = [temperature&.then { "#{_1} C" },
                     memory_free&.then { "#{_1 >> 20} of #{memory_total >> 20} MiB free" },
                     ecc_corrected&.then { "new ECC errors: #{_1} corrected, #{ecc_uncorrected} uncorrected" },
                     "Xid errors: #{xid_errors ? xid_errors.values.sum : "not reported"}"]
          "#{status}#{" (#{problems.join("; ")})" if problems.any?}, #{figures.compact.join(", ")}"
        end

        def inspect = "#<#{self.class} #{self}>"

        protected

        # How many readings in a row have been critical.
        attr_reader :streak

        private

        def too_hot? = !slowdown_temperature.nil? && temperature.to_i >= slowdown_temperature

        def grave_problems
          [("too hot" if too_hot?), ("uncorrected ECC errors" if ecc_uncorrected&.positive?),
           *(xid_errors.to_h.keys & GRAVE_XIDS).map { "Xid #{_1}" }]
        end

        def light_problems(xids_before)
          new_xids = xid_errors.to_h.except(*GRAVE_XIDS).reject { |xid, count| count == xids_before[xid] }
          [("hot" if temperature.to_i >= TEMP_WARNING && !too_hot?),
           ("nearly out of memory" if memory_free&.<(MEMORY_THRESHOLD * memory_total)),
           *new_xids.keys.map { "Xid #{_1}" }].compact
        end

        def verdict
          return problems.empty? ? STATUS_HEALTHY : STATUS_WARNING if usable?

          @streak < FAILURE_THRESHOLD ? STATUS_CRITICAL : STATUS_FAILED
        end
      end
    end
  end
end
