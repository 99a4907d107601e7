# frozen_string_literal: true

require "stringio"

module Ignis
  module Collective
    module CLI
      # Starts the ranks that bench's options ask for, in this process or in new ones.
      module Ranks
        MARK = "--as-rank"
        # What each process of +--processes+ runs.
        MAIN = "require 'ignis/collective/cli'; exit Ignis::Collective::CLI.run([*ARGV, '#{MARK}'])".freeze

        class << self
          # Yields the communicator in each process, and an output that only the first one's is kept of. +command+ is
          # the whole command line. Returns the exit status.
          def start(command, options, out, err, &)
            return join(options, LauncherEnv.place, out, &) if command.include?(MARK)

            if options[:processes] == 1
              place = LauncherEnv.place
              return join(options.launched(place), place, out, &)
            end
            options.cases(options.devices.size)
            Run.launch([*Run::RUBY, "-e", MAIN, "--", *command], nodes: Run::Nodes.new(options[:processes]), out:, err:)
          end

          private

          def join(options, place, out)
            options.host_of(place[:rank])&.then { |host| ENV["IGNIS_HOST_ID"] = host.to_s }
            Communicator.open(**options.ranks(place[:rank]), **place.slice(:rank, :world_size),
                              timeout: options.timeout) do |comm|
              yield comm, comm.rank.zero? ? out : StringIO.new
            end
          end
        end
      end
    end
  end
end
