# frozen_string_literal: true

require_relative "bench/options"
require_relative "bench/pattern"
require_relative "bench/workload"
require_relative "bench/measurement"
require_relative "bench/report"

module Ignis
  module Collective
    module CLI
      # Times a collective through the public API, as nccl-tests does, beside the copy floor.
      module Bench
        class << self
          # Returns whether every result was right.
          def run(arguments, out)
            options = Options.new(arguments)
            return out.puts(options.help) || true if options.help

            Communicator.open(**options.ranks, timeout: options[:timeout]) do |comm|
              cases = options.cases(comm.size)
              report = Report.new(out, json: options[:json])
              report.start(comm, options)
              cases.each { |job| report.add(Measurement.new(comm, job, options).row) }
              report.finish
            end
          end
        end
      end
    end
  end
end
