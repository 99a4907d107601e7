# frozen_string_literal: true

require_relative "run/launcher"
require_relative "run/nodes"
require_relative "run/options"

module Ignis
  module Collective
    module CLI
      # Runs a script as one process a rank.
      module Run
        class << self
          # Returns the exit status.
          def run(arguments, out, err)
            options = Options.new(arguments)
            return out.puts(options.help) || 0 if options.help

            nodes = Nodes.new(options.count, **options.for_nodes)
            launch(["--", options.script, *options.arguments], nodes:, out:, err:, **options.for_launcher)
          end

          # Runs Ruby with +arguments+ on this node's ranks, again as long as the job fails and may be restarted.
          def launch(arguments, nodes:, err:, **options)
            loop do
              launcher = Launcher.new(arguments, nodes:, err:, **options)
              status = launcher.run
              return status unless nodes.restart?(status.zero?, launcher.ended_by_user?)

              err.puts "ignis-collective: restarting the job (#{nodes.restarts} of #{nodes.max_restarts})"
            end
          ensure
            nodes.close
          end
        end
      end
    end
  end
end
