# frozen_string_literal: true

require "optparse"

module Ignis
  module Collective
    module CLI
      module Run
        # The command line. It ends at the script's name: the rest is the script's.
        class Options
          # Each number's key, range, and lines for OptionParser.
          NUMBERS = [
            [:count, 1..Native::MAX_RANKS, "-n", "--nproc-per-node N", "the ranks on this node (1)"],
            [:nnodes, 1..Native::MAX_RANKS, "--nnodes N", "the nodes, each with a launcher of its own (1)"],
            [:node_rank, 0...Native::MAX_RANKS, "--node-rank R", "this node's number (0)"],
            [:port, 1..65_535, "--master-port PORT", "with --master-addr, as torchrun has it (29500)"],
            [:max_restarts, 0..1_000_000, "--max-restarts N", "how often a job that fails is started again (0)"],
            [:timeout, 1..1_000_000, "--timeout SECONDS", "how long to wait for the other nodes (600)"]
          ].freeze

          attr_reader :help, :script, :arguments

          def initialize(arguments)
            @values = { count: 1, nnodes: 1, node_rank: 0, port: 29_500, tag: false, keep_going: false }
            @help = nil
            @script, *@arguments = parser.order(arguments)
            return if help
            raise ArgumentError, "run needs a script\n\n#{parser.help}" unless script
            raise ArgumentError, "there is no script #{script.inspect}" unless File.file?(script)

            check_nodes
          end

          def count = @values[:count]
          def for_nodes = { **@values.slice(:nnodes, :node_rank, :timeout, :max_restarts), master: }
          def for_launcher = @values.slice(:tag, :keep_going)

          private

          def parser
            OptionParser.new("Usage: ignis-collective run -n N [options] script.rb [ARGS]") do |parser|
              parser.version = VERSION
              NUMBERS.each do |key, range, *lines|
                parser.on(*lines) { |text| @values[key] = number(text, range, lines.first.split.first) }
              end
              parser.on("--master HOST:PORT", "where node 0 listens") { |text| @values[:master] = text }
              parser.on("--master-addr HOST", "the same, without the port") { |text| @values[:host] = text }
              parser.on("--tag", "start each line of output with its rank") { @values[:tag] = true }
              parser.on("--keep-going", "leave the other ranks running when one fails") { @values[:keep_going] = true }
              parser.on("-h", "--help") { @help = parser.help }
            end
          end

          def number(text, range, flag)
            return text.to_i if text.match?(/\A\d+\z/) && range.cover?(text.to_i)

            raise ArgumentError, "#{flag} takes a whole number from #{range.min} to #{range.max}, got #{text.inspect}"
          end

          def master
            @values[:master] || @values[:host]&.then { |host| LauncherEnv.address(host, @values[:port]) }
          end

          def check_nodes
            nnodes, node_rank = @values.values_at(:nnodes, :node_rank)
            if node_rank >= nnodes
              raise ArgumentError, "--node-rank is #{node_rank}, but must be below --nnodes (#{nnodes})"
            end
            raise ArgumentError, "--nnodes #{nnodes} needs --master HOST:PORT, at node 0" if nnodes > 1 && !master
            return if master.nil? || master[/\A.+:(\d+)\z/, 1].to_i.between?(1, 65_535)

            raise ArgumentError, "--master takes HOST:PORT, got #{master.inspect}"
          end
        end
      end
    end
  end
end
