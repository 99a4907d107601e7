# frozen_string_literal: true

require_relative "run/launcher"
require_relative "run/nodes"
require_relative "run/options"

module Ignis
  module Collective
    module CLI
      # Runs a script as one process a rank.
      module Run
        # Returns the exit status.
        def self.run(arguments, out, err)
          options = Options.new(arguments)
          return out.puts(options.help) || 0 if options.help

          nodes = Nodes.new(options.count, **options.for_nodes)
          Launcher.new(["--", options.script, *options.arguments], nodes:, out:, err:, **options.for_launcher).run
        end
      end
    end
  end
end
