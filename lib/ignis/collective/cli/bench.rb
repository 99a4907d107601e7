# frozen_string_literal: true

require "stringio"
require_relative "bench/options"
require_relative "bench/pattern"
require_relative "bench/foreign"
require_relative "bench/workload"
require_relative "bench/measurement"
require_relative "bench/report"

module Ignis
  module Collective
    module CLI
      # Times a collective through the public API, as nccl-tests does, beside the copy floor.
      module Bench
        # What each process of +--processes+ runs.
        RANK = "require 'ignis/collective/cli'; exit Ignis::Collective::CLI.run(['bench', '--as-rank', *ARGV])"

        class << self
          # Returns the exit status.
          def run(arguments, out, err)
            options = Options.new(arguments - ["--as-rank"])
            return out.puts(options.help) || 0 if options.help
            return measure(options, LauncherEnv.place, out) if arguments.include?("--as-rank")

            if options[:processes] == 1
              place = LauncherEnv.place
              return measure(options.launched(place), place, out)
            end
            options.cases(options.devices.size)
            nodes = Run::Nodes.new(options[:processes])
            Run::Launcher.new(["-e", RANK, "--", *arguments], nodes:, out:, err:).run
          end

          private

          def measure(options, place, out)
            options.host_of(place[:rank])&.then { |host| ENV["IGNIS_HOST_ID"] = host.to_s }
            Communicator.open(**options.ranks(place[:rank]), **place.slice(:rank, :world_size),
                              timeout: options[:timeout]) do |comm|
              cases = options.cases(comm.size)
              report = Report.new(comm.rank.zero? ? out : StringIO.new, json: options[:json])
              report.start(comm, options)
              cases.each { |job| report.add(Measurement.new(comm, job, options).row) }
              report.finish || comm.rank.positive? ? 0 : 1
            end
          end
        end
      end
    end
  end
end
