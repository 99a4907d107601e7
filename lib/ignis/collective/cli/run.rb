# frozen_string_literal: true

require "optparse"
require_relative "run/launcher"

module Ignis
  module Collective
    module CLI
      # Runs a script as one process a rank.
      module Run
        class << self
          # Returns the exit status. Options end at the script's name: the rest are the script's.
          def run(arguments, out, err)
            options = { count: 1, tag: false, keep_going: false }
            parser = parser_for(options)
            script, *rest = parser.order(arguments)
            return out.puts(parser.help) || 0 if options[:help]
            raise ArgumentError, "run needs a script\n\n#{parser.help}" unless script
            raise ArgumentError, "there is no script #{script.inspect}" unless File.file?(script)

            Launcher.new(["--", script, *rest], out:, err:, **options).run
          end

          private

          def parser_for(options)
            OptionParser.new("Usage: ignis-collective run -n N [options] script.rb [ARGS]") do |parser|
              parser.version = VERSION
              parser.on("-n", "--nproc-per-node N", "the number of ranks (1)") { |text| options[:count] = count(text) }
              parser.on("--tag", "start each line of output with its rank") { options[:tag] = true }
              parser.on("--keep-going", "leave the other ranks running when one fails") { options[:keep_going] = true }
              parser.on("-h", "--help") { options[:help] = true }
            end
          end

          def count(text)
            return text.to_i if text.match?(/\A\d+\z/) && text.to_i.between?(1, Native::MAX_RANKS)

            raise ArgumentError, "-n takes a whole number from 1 to #{Native::MAX_RANKS}, got #{text.inspect}"
          end
        end
      end
    end
  end
end
