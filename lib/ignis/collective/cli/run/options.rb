# frozen_string_literal: true

require "etc"
require_relative "../nccl_library"
require_relative "flags"

module Ignis
  module Collective
    module CLI
      module Run
        # What the command line asks for.
        class Options
          MASTER_PORT = 29_500
          ENDPOINT_PORT = 29_400
          MAX_REPLACEMENTS = 3
          WITH_PORT = /\A(\[.+\]|[^:]+):\d+\z/

          # Nil unless it was asked for.
          attr_reader :help

          def initialize(arguments)
            flags = Flags.new(arguments)
            @values = { count: 1, nnodes: 1..1, **flags.values }
            @program, *@arguments = flags.rest
            @help = (flags.help if @values[:help])
            return if help
            raise ArgumentError, "run needs a script\n\n#{flags.help}" unless @program

            check_program
            check_nodes
            check_elasticity
          end

          def command = @values[:no_ruby] ? [@program, *@arguments] : [*RUBY, "--", @program, *@arguments]

          # The ranks on this node.
          def count
            case @values[:count]
            when :gpu then Native.gpu_count.nonzero? || raise(ArgumentError, "-n is gpu, but this node has no GPU")
            when :auto then Native.gpu_count.nonzero? || core_count
            when :cpu then core_count
            else @values[:count]
            end
          end

          # Whether processes may join a job of several nodes.
          def elastic_nodes? = range? || (nnodes > 1 && replace?)

          def for_nodes
            counts = range? ? { nnodes: min_nodes, max_nodes: nnodes, peers: } : { nnodes: }
            { **@values.slice(:timeout, :max_restarts), **counts, node_rank:, master:, name:, identity: }
          end

          def for_launcher
            { **@values.slice(:console, :grace, :keep_going, :tag, :shown), max_replacements:, variables: }.compact
          end

          private

          def variables
            { "ROLE_NAME" => @values[:role], **(@values[:nccl] ? NcclLibrary.variables : {}) }.compact
          end

          # The most that the job may have.
          def nnodes = @values[:nnodes].max
          def min_nodes = @values[:nnodes].min
          def range? = min_nodes < nnodes
          def replace? = @values.key?(:replace)
          def nnodes_flag = "--nnodes #{[min_nodes, nnodes].uniq.join(":")}"

          # Nil if no process can join the job.
          def max_replacements = replace? ? @values.fetch(:max_replacements, MAX_REPLACEMENTS) : (0 if range?)

          def core_count = [Etc.nprocessors, Native::MAX_RANKS / nnodes].min
          def name = @values[:name] || LauncherEnv.text("IGNIS_JOB")

          def identity
            return if nnodes == 1

            identity = name ? JobIdentity.named(name) : JobIdentity.of_command(@program, @arguments)
            # A late launcher learns nothing from the others, so it must have the numbers that limit the job's size.
            JobIdentity.for_purpose(identity, range? ? "launchers #{nnodes_flag} -n #{count}" : "launchers")
          end

          # Nil where the nodes are to be numbered as they come.
          def node_rank
            return if range?

            is_dynamic = @values[:backend] == "c10d" || (@values[:endpoint] && @values[:backend] != "static")
            @values.fetch(:node_rank) { 0 unless is_dynamic }
          end

          # Nil for a free port on loopback.
          def master
            return if @values[:standalone]
            return endpoint if @values[:endpoint]
            return unless @values[:host] || (@values[:port] && nnodes == 1)

            address(@values.fetch(:host, "127.0.0.1"), @values.fetch(:port, MASTER_PORT))
          end

          def endpoint
            text = @values[:endpoint]
            host, port = text.match(/\A(\[.+\]|[^:]+)(?::(\d+))?\z/)&.captures
            port = port ? port.to_i : ENDPOINT_PORT
            unless host && port.between?(nnodes == 1 ? 0 : 1, 65_535)
              raise ArgumentError, "--rdzv-endpoint takes HOST or HOST:PORT, got #{text.inspect}"
            end

            # Under torchrun, several c10d jobs of one node may name the same endpoint.
            takes_free_port = nnodes == 1 && (port.zero? || @values[:backend] == "c10d")
            address(host, port) unless takes_free_port
          end

          def address(host, port) = LauncherEnv.address(check_host(host), port)

          def peers
            @values.fetch(:peers, []).map do |host|
              raise ArgumentError, "--peers takes hosts without ports, got #{host.inspect}" if host.match?(WITH_PORT)

              check_host(host).delete("[]")
            end
          end

          def check_host(host)
            host.match?(/\A[!-~]+\z/n) ? host : raise(ArgumentError, "#{host.inspect} is not a host's name or address")
          end

          def check_program
            return check_executable if @values[:no_ruby]
            return if File.file?(@program)

            raise ArgumentError, "there is no script #{@program.inspect}. --no-ruby runs a program from the PATH"
          end

          def check_executable
            folders = ENV.fetch("PATH", "/usr/bin:/bin").b.split(":", -1).map { |folder| folder.empty? ? "." : folder }
            paths = @program.include?("/") ? [@program] : folders.map { |folder| File.join(folder, @program.b) }
            return if paths.any? { |path| File.file?(path) && File.executable?(path) }

            raise ArgumentError, "there is no executable program #{@program.inspect}"
          end

          def check_nodes
            if node_rank && node_rank >= nnodes
              raise ArgumentError, "--node-rank is #{node_rank}, but must be below --nnodes (#{nnodes})"
            end
            return if nnodes == 1
            raise ArgumentError, "--standalone is for one node, not #{nnodes_flag}" if @values[:standalone]
            raise ArgumentError, "#{nnodes_flag} needs --master HOST:PORT, or --rdzv-endpoint" unless master
          end

          def check_elasticity
            raise ArgumentError, "--max-replacements needs --replace" if @values[:max_replacements] && !replace?
            raise ArgumentError, "--peers needs --nnodes MIN:MAX" if @values[:peers] && !range?

            check_elastic_nodes if elastic_nodes?
          end

          def check_elastic_nodes
            if master.end_with?(":65535")
              raise ArgumentError, "the master's port must be below 65535, because the ranks take the next one"
            end
            return if @values.fetch(:max_restarts, 0).zero?

            raise ArgumentError, "--max-restarts cannot restart nodes that go on without each other, as they do with " \
                                 "#{range? ? nnodes_flag : "--replace"}. Leave it out: --replace restarts single ranks"
          end
        end
      end
    end
  end
end
