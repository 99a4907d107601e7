# frozen_string_literal: true

module Ignis
  module Collective
    class HealthMonitor
      # One GPU's condition at one time. A figure is nil if the GPU does not report it.
      class Reading
        # These Xid errors are a program's own, such as a bad address, and say little of the GPU.
        PROGRAM_XIDS = [13, 31, 43, 45, 68, 109].freeze
        private_constant :PROGRAM_XIDS
        private_class_method :new

        def self.take(gpu, previous)
          new(Native.gpu_health(gpu), nil, previous)
        rescue DeviceError => e
          new([], e.message, previous)
        end
        private_class_method :take

        # +temperature+ is in degrees Celsius, and the memory in bytes. The ECC errors are those since the driver was
        # loaded. +xid_errors+ counts each since this process's first reading. +problems+ explain the +status+.
        attr_reader :status, :problems, :temperature, :memory_free, :memory_total, :ecc_corrected, :ecc_uncorrected,
                    :xid_errors

        def initialize(figures, failure, previous)
          @temperature, (@memory_free, @memory_total), (@ecc_corrected, @ecc_uncorrected), xids = figures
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
                     ecc_corrected&.then { "ECC errors: #{_1} corrected, #{ecc_uncorrected} uncorrected" },
                     "Xid errors: #{xid_errors ? xid_errors.values.sum : "not reported"}"]
          "#{status}#{" (#{problems.join("; ")})" if problems.any?}, #{figures.compact.join(", ")}"
        end

        def inspect = "#<#{self.class} #{self}>"

        protected

        # How many readings in a row have been critical.
        attr_reader :streak

        private

        def grave_problems
          [("too hot" if temperature&.>=(TEMP_CRITICAL)), ("uncorrected ECC errors" if ecc_uncorrected&.positive?),
           *(xid_errors.to_h.keys - PROGRAM_XIDS).map { "Xid #{_1}" }]
        end

        def light_problems(xids_before)
          new_xids = xid_errors.to_h.slice(*PROGRAM_XIDS).reject { |xid, count| count == xids_before[xid] }
          [("hot" if (TEMP_WARNING...TEMP_CRITICAL).cover?(temperature)),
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
