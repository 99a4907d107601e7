# frozen_string_literal: true

require "optparse"
require_relative "../whole_number"

module Ignis
  module Collective
    module CLI
      module Run
        # Reads the flags, ours and torchrun's, into a Hash. They end at the script's name: the rest is the script's.
        class Flags
          USAGE = "Usage: ignis-collective run -n N [options] script.rb [ARGS]"
          RANKS = (1..Native::MAX_RANKS)
          INDEXES = (0...Native::MAX_RANKS)
          SECONDS = (1..1_000_000)
          # The flags that torchrun also takes from variables, such as PET_NNODES. Kubeflow sets those.
          FROM_VARIABLES = %w[nnodes nproc-per-node node-rank master-addr master-port rdzv-backend rdzv-endpoint rdzv-id
                              rdzv-conf max-restarts].freeze

          attr_reader :values, :rest

          def initialize(arguments)
            @values = {}
            @parser = OptionParser.new(USAGE)
            @parser.version = VERSION
            define_placement
            define_behaviour
            define_torchrun
            define_torchrun_logs
            # Arguments are bytes to a program, and OptionParser raises on those that are not valid text.
            count = @parser.order(from_variables + arguments.map(&:b)).size
            @rest = arguments.last(count)
          end

          def help = @parser.help

          private

          def from_variables
            FROM_VARIABLES.filter_map do |flag|
              LauncherEnv.text("PET_#{flag.upcase.tr("-", "_")}")&.then { |value| "--#{flag}=#{value}".b }
            end
          end

          # The block turns the flag's text into its value.
          def on(key, *lines)
            @parser.on(*lines) { |text| values[key] = block_given? ? yield(text) : text }
          end

          def define_placement
            on(:count, "-n", "--nproc-per-node N", "the ranks on this node (1), or gpu, cpu or auto") do |text|
              %w[gpu cpu auto].include?(text) ? text.to_sym : number(text, RANKS, "-n", ", or gpu, cpu or auto")
            end
            on(:nnodes, "--nnodes N", "the nodes (1), or MIN:MAX if they may come and go") { |text| node_range(text) }
            on(:node_rank, "--node-rank R", "this node's number (0)") { |text| number(text, INDEXES, "--node-rank") }
            @parser.on("--master HOST:PORT", "where node 0 listens") { |text| take_master(text) }
            on(:peers, "--peers HOST,...", "with MIN:MAX, other nodes where the job may be running") { _1.split(",") }
            on(:name, "--job NAME", "names a job whose commands differ by node") { |text| name(text, "--job") }
            on(:timeout, "--timeout SECONDS", "how long to wait for the other nodes (600)") do |text|
              number(text, SECONDS, "--timeout")
            end
          end

          def define_behaviour
            on(:max_restarts, "--max-restarts N", "how often a job that fails is started again (0)") do |text|
              number(text, 0..1_000_000, "--max-restarts")
            end
            on(:replace, "--replace", "start a new process for a rank that fails, while the others go on")
            on(:max_replacements, "--max-replacements N", "how many in a row may fail in a rank's place (3)") do |text|
              number(text, 1..1_000_000, "--max-replacements")
            end
            on(:grace, "--grace SECONDS", "--shutdown-timeout", "from SIGTERM to SIGKILL (30)") { |text| grace(text) }
            on(:keep_going, "--keep-going", "leave the other ranks running when one fails")
            on(:console, "--console RANK", "the rank that has the terminal (this node's first)") do |text|
              number(text, INDEXES, "--console")
            end
            on(:tag, "--tag", "start each line of output with its rank")
            on(:no_ruby, "--no-ruby", "--no-python", "run any program in place of a Ruby script") { true }
            on(:nccl, "--nccl", "give the ranks this gem's libnccl.so.2 in place of NVIDIA's")
            on(:help, "-h", "--help")
          end

          def define_torchrun
            @parser.separator "\nAs torchrun has them:"
            on(:standalone, "--standalone", "one node, at a free port")
            on(:host, "--master-addr HOST", "where node 0 listens (127.0.0.1)")
            on(:port, "--master-port PORT", "its port (29500)") { |text| number(text, 1..65_535, "--master-port") }
            on(:endpoint, "--rdzv-endpoint HOST[:PORT]", "where nodes meet that need no --node-rank (port 29400)")
            on(:name, "--rdzv-id NAME", "the same as --job") { |text| name(text, "--rdzv-id") unless text == "none" }
            on(:backend, "--rdzv-backend NAME", "c10d or static") { |text| backend(text) }
            @parser.on("--rdzv-conf KEY=VALUE,...", "timeout and join_timeout are --timeout") { take_settings(_1) }
            on(:role, "--role NAME", "the ranks' ROLE_NAME")
            %w[monitor-interval start-method local-addr signals-to-handle].each do |flag|
              @parser.on("--#{flag} VALUE", "no effect")
            end
          end

          def define_torchrun_logs
            on(:shown, "--local-ranks-filter R,...", "show only these local ranks' output") do |text|
              text.split(",").map { |rank| number(rank, INDEXES, "--local-ranks-filter") } unless text.empty?
            end
            on(:tag, "-t", "--tee STREAMS", "the same as --tag, unless it is 0") { |text| text != "0" }
            @parser.on("-r", "--redirects 0", "any other value is refused") { refuse_logs("--redirects") if _1 != "0" }
            @parser.on("--log-dir FOLDER", "refused") { refuse_logs("--log-dir") }
          end

          def number(...) = WholeNumber.parse(...)

          def node_range(text)
            bounds = text.match(/\A(.+):(.+)\z/)&.captures || [text, text]
            least, most = bounds.map { |bound| number(bound, RANKS, "--nnodes", ", or two as MIN:MAX") }
            raise ArgumentError, "--nnodes is #{text}, but MIN must not be above MAX" if least > most

            least..most
          end

          def grace(text)
            return text.to_f if text.match?(/\A\d{1,9}(\.\d+)?\z/)

            raise ArgumentError, "--grace takes a number of seconds, got #{text.inspect}"
          end

          def name(text, flag) = text.empty? ? raise(ArgumentError, "#{flag} needs a name that is not empty") : text

          def backend(text)
            return text if %w[c10d static].include?(text)

            raise ArgumentError, "--rdzv-backend takes c10d or static, got #{text.inspect}. The nodes need no server"
          end

          def take_master(text)
            host, port = text.match(/\A(.+):(\d+)\z/)&.captures
            raise ArgumentError, "--master takes HOST:PORT, got #{text.inspect}" unless port.to_i.between?(1, 65_535)

            values.update(host:, port: port.to_i, endpoint: nil)
          end

          # The other keys tune torchrun's own store.
          def take_settings(text)
            text.split(",").each do |setting|
              key, value = setting.split("=", 2).map(&:strip)
              raise ArgumentError, "--rdzv-conf takes KEY=VALUE,..., got #{text.inspect}" unless value

              values[:timeout] = number(value, SECONDS, "--rdzv-conf #{key}") if %w[timeout join_timeout].include?(key)
            end
          end

          def refuse_logs(flag)
            raise ArgumentError, "#{flag} is not supported: run writes no log files. Redirect its output instead"
          end
        end
      end
    end
  end
end
