# frozen_string_literal: true

require "rbconfig"
require_relative "run/elastic_launcher"
require_relative "run/elastic_nodes"
require_relative "run/options"

module Ignis
  module Collective
    module CLI
      # Runs a script as one process a rank.
      module Run
        # How a Ruby rank's command starts.
        RUBY = [RbConfig.ruby, "-I", File.expand_path("../../..", __dir__), "-r", "#{__dir__}/run/rank.rb"].freeze

        class << self
          # Returns the exit status.
          def run(arguments, out, err)
            options = Options.new(arguments)
            return out.puts(options.help) || 0 if options.help

            nodes = (options.elastic_nodes? ? ElasticNodes : Nodes).new(options.count, **options.for_nodes)
            launch(options.command, nodes:, out:, err:, **options.for_launcher)
          end

          # Runs +command+ on this node's ranks, again as long as the job fails and may be restarted.
          def launch(command, nodes:, **options)
            loop do
              launcher = (options.key?(:max_replacements) ? ElasticLauncher : Launcher).new(command, nodes:, **options)
              status = launcher.run
              return status unless nodes.restart?(status.zero?, launcher.ended_by_user?)
            end
          ensure
            nodes.close
          end
        end
      end
    end
  end
end
