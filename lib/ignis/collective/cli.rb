# frozen_string_literal: true

require_relative "../collective"
require_relative "cli/info"
require_relative "cli/run"
require_relative "cli/bench"
require_relative "cli/check"
require_relative "cli/plan_command"
require_relative "cli/tune"

module Ignis
  module Collective
    # The +ignis-collective+ command. Only its arguments and output are public.
    module CLI
      USAGE = <<~TEXT
        Usage: ignis-collective COMMAND

          info                 devices, topology, transports, and why any is unavailable
          check                check every collective, algorithm and link, and write a report (see check --help)
          bench COLLECTIVE     time and check a collective beside the copy floor (see bench --help)
          run -n N SCRIPT      one process a rank (see run --help)
          plan check|show|run  prove, draw or run a plan (see plan --help)
          tune                 time the algorithms, and save the winners (see tune --help)
          version
      TEXT
      private_constant :USAGE, :Info, :Check, :Bench, :Run, :Ranks, :Multicast, :PlanSource, :PlanCommand, :Tune

      class << self
        # Returns the exit status: 1 for a failure or a wrong result, 2 for bad arguments, or a failed rank's.
        def run(arguments, out: $stdout, err: $stderr)
          command, *rest = arguments
          runner = { "check" => Check, "bench" => Bench, "run" => Run, "plan" => PlanCommand, "tune" => Tune }[command]
          runner ? runner.run(rest, out, err) : describe(command, rest, out)
        rescue ArgumentError, OptionParser::ParseError, Error, SystemCallError => e
          err.puts "ignis-collective: #{e.message}"
          e.is_a?(Error) || e.is_a?(SystemCallError) ? 1 : 2
        rescue Interrupt
          130
        end

        private

        def describe(command, arguments, out)
          text = case command
                 when "info" then Info.text
                 when "version", "--version", "-v" then VERSION
                 when "help", "--help", "-h", nil then USAGE
                 else raise ArgumentError, "unknown command #{command.inspect}\n\n#{USAGE}"
                 end
          raise ArgumentError, "#{command} takes no arguments, got #{arguments.join(" ")}" unless arguments.empty?

          out.puts text
          0
        end
      end
    end
  end
end
