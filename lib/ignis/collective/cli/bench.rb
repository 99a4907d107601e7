# frozen_string_literal: true

require_relative "plan_source"
require_relative "ranks"
require_relative "bench/options"
require_relative "bench/pattern"
require_relative "bench/foreign"
require_relative "bench/workload"
require_relative "bench/rotation"
require_relative "bench/timer"
require_relative "bench/measurement"
require_relative "bench/chart"
require_relative "bench/report"

module Ignis
  module Collective
    module CLI
      # Times a collective through the public API, as nccl-tests does, beside the copy floor.
      module Bench
        class << self
          # Returns the exit status.
          def run(arguments, out, err)
            options = Options.new(arguments - [Ranks::MARK])
            return out.puts(options.help) || 0 if options.help

            Ranks.start(["bench", *arguments], options, out, err) { |comm, own| measure(comm, options, own) }
          end

          private

          def measure(comm, options, out)
            cases = options.cases(comm.size)
            report = Report.new(options[:svg] == "-" ? StringIO.new : out, options)
            report.start(comm)
            cases.cycle(options[:cycles].nonzero?) { |job| report.add(Measurement.new(comm, job, options).row) }
            is_right = report.finish
            File.write(options[:output], report.json) if options[:output] && comm.rank.zero?
            draw(report.chart, options[:svg], out) if options[:svg] && comm.rank.zero?
            is_right || comm.rank.positive? ? 0 : 1
          end

          def draw(chart, path, out) = path == "-" ? out.print(chart) : File.write(path, chart)
        end
      end
    end
  end
end
