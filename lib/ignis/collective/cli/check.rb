# frozen_string_literal: true

require_relative "bench"
require_relative "info"
require_relative "check/arrangement"
require_relative "check/cases"
require_relative "check/outcome"
require_relative "check/progress"
require_relative "check/redaction"
require_relative "check/report"
require_relative "check/worker"
require_relative "check/workers"
require_relative "check/workload"

module Ignis
  module Collective
    module CLI
      # Checks every collective by every algorithm over every kind of link of this machine, and writes a report. This
      # process only watches those that do the work, so no fault of a GPU or its driver can hang it.
      class Check
        USAGE = <<~TEXT
          Usage: ignis-collective check [options]

          Checks every collective, algorithm and link of this machine against numbers from the host.

            -o, --output FILE        where the report goes (ignis-check.txt)
            -e, --maxbytes SIZE      the largest tensor (8M)
            -T, --timeout SECONDS    for each call (60)
            --device cpu|gpu         only host ranks, or only GPUs
        TEXT

        def self.run(arguments, out, _err) = new(arguments).run(out)

        def initialize(arguments)
          @path = "ignis-check.txt"
          @most_bytes = Cases::SIZES.last
          @timeout = 60
          rest = parser.parse(arguments)
          raise ArgumentError, "check takes only options, got #{rest.join(" ")}" if rest.any?
          raise ArgumentError, "--maxbytes must be at least #{Cases::LEAST_BYTES}" if @most_bytes < Cases::LEAST_BYTES
        end

        # Returns the exit status.
        def run(out)
          return out.puts(USAGE) || 0 if @wants_help

          report = Report.new(@path)
          progress = Progress.new(out)
          arrangements = look_at_machine(report, progress)
          progress.total = arrangements.sum { |arrangement| cases_of(arrangement).size }
          arrangements.each { |arrangement| check(arrangement, report, progress) }
          report.finish
          progress.say("#{report.verdict} Please send #{@path} to the maintainers, whatever it says.")
          report.passed? ? 0 : 1
        rescue Interrupt
          progress&.say("Interrupted. #{@path} has the results so far.")
          raise
        ensure
          progress&.clear
        end

        private

        def parser
          OptionParser.new do |parser|
            parser.on("-o", "--output FILE") { |path| @path = path }
            parser.on("-e", "--maxbytes SIZE") { |text| @most_bytes = Bench::Sizes.parse(text) }
            parser.on("-T", "--timeout SECONDS") { |text| @timeout = WholeNumber.parse(text, 1..86_400, "--timeout") }
            parser.on("--device KIND", %w[cpu gpu]) { |kind| @device = kind }
            parser.on("-h", "--help") { @wants_help = true }
          end
        end

        def cases_of(arrangement) = Cases.list(arrangement, @most_bytes)

        # Returns the arrangements of ranks that it has room for.
        def look_at_machine(report, progress)
          outcome = Outcome.new("this machine's devices", [], 1)
          progress.show(outcome.name)
          watch(outcome, {}, { task: "describe" })
          facts = outcome.facts
          fault = facts[:driver_error] || ("there is no GPU" if @device == "gpu" && facts[:gpus] == [])
          outcome.stop(fault) if fault && @device != "cpu"
          report.describe(facts.fetch(:text, ""))
          conclude(outcome, report, progress) unless outcome.passed?
          arrangements(facts)
        end

        def arrangements(facts)
          [*(Arrangement.on_host(facts[:has_ucx]) unless @device == "gpu"),
           *(Arrangement.on_gpus(facts.fetch(:gpus, []), facts[:has_ucx]) unless @device == "cpu")]
        end

        def check(arrangement, report, progress)
          outcome = Outcome.new(arrangement.name, cases_of(arrangement), arrangement.processes)
          task = { task: "check", arrangement: arrangement.to_h, most_bytes: @most_bytes, timeout: @timeout }
          before = progress.done
          watch(outcome, arrangement.variables, task) { progress.show(outcome.name, before + outcome.finished) }
          progress.done = before + outcome.cases.size
          conclude(outcome, report, progress)
        end

        # A rank that waits for another times out first, and names it.
        def watch(outcome, variables, task, &) = Workers.new(outcome, variables, task).watch((2 * @timeout) + 5, &)

        def conclude(outcome, report, progress)
          report.add(outcome)
          progress.say(outcome.summary)
        end
      end
    end
  end
end
