# frozen_string_literal: true

require_relative "../../exit_record"
require_relative "descendants"
require_relative "descriptor_limit"
require_relative "failure"
require_relative "watchdog"

module Ignis
  module Collective
    module CLI
      module Run
        # The processes of one job on this node, and what they are told. Each rank leads a session and a process group.
        class Job
          # +variables+ are those that the command line asks for.
          def initialize(command, nodes, variables:)
            @command = command
            @nodes = nodes
            @variables = variables
            @pids = {}
            # The ranks that the running job has yet to admit.
            @newcomers = []
            # The groups of ranks that have ended, for as long as they have members.
            @left_groups = []
            @told_to_end = Hash.new { |groups, signal| groups[signal] = [] }
            @descriptors = DescriptorLimit.new(nodes.ranks.size)
            @exits = ExitRecord.new(nodes.ranks)
            @watchdog = Watchdog.new
            @descendants = Descendants.new
          end

          # The block gives a rank's +:in+, +:out+ and +:err+. The outputs are closed here once the rank has them.
          # +joins+ says that the job is running already.
          def start(ranks, joins:)
            shared = variables.merge("IGNIS_JOIN" => ("1" if joins))
            @newcomers |= ranks.to_a if joins
            ranks.each do |rank|
              local_rank = rank - @nodes.ranks.first
              own = { "RANK" => rank.to_s, "ROLE_RANK" => rank.to_s, "LOCAL_RANK" => local_rank.to_s }
              streams = yield rank, local_rank
              @exits.clear(rank)
              @pids[rank] = spawn_rank(shared.merge(own), streams)
              @watchdog.watch(@pids[rank])
              streams.values_at(:out, :err).each(&:close)
            end
          end

          def running? = @pids.any?
          def running_ranks = @pids.keys
          def running_groups = @pids.values

          # The running ranks that need no admission, or have had it.
          def members = running_ranks - @newcomers
          def waiting?(rank) = @newcomers.include?(rank)

          # Whether the rank has got as far as a communicator with the others.
          def member?(rank) = generation_of(rank).positive?
          def generation_of(rank) = @exits.generation_of(rank)

          # Whether any process of the job is alive, be it a rank or not.
          def alive? = running? || @descendants.groups.any?

          # The ranks that have ended since the last time, with their statuses.
          def reap
            @nodes.exits.each { |rank, *lost| @exits.add(rank, lost) }
            ended = @pids.transform_values { |pid| Process.wait2(pid, Process::WNOHANG)&.last }.compact
            @newcomers.reject! { |rank| member?(rank) }
            causes_first(ended).each do |rank|
              @left_groups << @pids.delete(rank)
              @exits.add(rank)
              @nodes.tell_exit(rank, @exits.lost_by(rank))
            end
            forget_empty_groups
            ended
          end

          def reap_orphans = @descendants.reap(@pids.values)
          def complaint_of(rank) = @exits.complaint_of(rank)
          def failure_of(rank, status) = Failure.new(rank, status, complaint_of(rank), generation_of(rank))

          # Signals the ranks, and the children that have stayed in their groups.
          def signal(name) = @pids.each_value { |pid| signal_group(name, pid) }

          # Signals the groups, by default all that the job has started, but none twice. Those that are stopped wake up.
          def ask_to_end(name, groups = all_groups)
            fresh = groups - @told_to_end[name]
            @told_to_end[name] += fresh
            [name, "CONT"].product(fresh).each { |signal, group| signal_group(signal, group) }
          end

          def kill = all_groups.each { |group| signal_group("KILL", group) }

          def close
            kill if running?
            @pids.each_value { |pid| Process.wait(pid) }.clear
            reap_orphans
            [@descendants, @watchdog, @exits, @descriptors].each(&:close)
          end

          private

          # Of ranks that are found ended at once, one may have left only because it lost another.
          def causes_first(statuses)
            statuses.keys.sort_by { |rank| [complaint_of(rank) ? 1 : 0, statuses[rank].success? ? 1 : 0, rank] }
          end

          # The number of a group that has emptied may be given to another process.
          def forget_empty_groups
            @left_groups, empty = @left_groups.partition { |group| signal_group(0, group) }
            empty.each { |group| @watchdog.forget(group) }
          end

          def all_groups = running_groups | @left_groups | @descendants.groups

          # Returns whether there is such a group.
          def signal_group(name, group)
            Process.kill(name, -group)
            true
          rescue Errno::ESRCH, Errno::EPERM
            false
          end

          def variables
            { "ROLE_NAME" => "default", "TORCHELASTIC_USE_AGENT_STORE" => "False", "IGNIS_MASTER" => nil,
              "IGNIS_MASTERS" => nil, "IGNIS_EXITS" => @exits.path,
              "OMP_NUM_THREADS" => LauncherEnv.math_threads(@nodes.ranks.size), **@nodes.variables, **@variables }
          end

          # Returns once the child runs the command, and so has its own group and its own signal handlers.
          def spawn_rank(variables, streams)
            launcher = Process.pid
            IO.pipe do |reader, closed_by_exec|
              pid = fork { become_rank(launcher, variables, streams) }
              closed_by_exec.close
              reader.read
              pid
            end
          end

          def become_rank(launcher, variables, streams)
            Native.die_with_parent
            Process.setsid
            program, *arguments = @command
            return unless Process.ppid == launcher

            # Given as a pair, a program without arguments is not taken for a shell's command line.
            exec(variables, [program, program], *arguments, rlimit_nofile: @descriptors.original, **streams)
          rescue SystemCallError => e
            warn "ignis-collective: #{e.message}"
          ensure
            exit!(127)
          end
        end
      end
    end
  end
end
