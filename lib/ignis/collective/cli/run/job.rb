# frozen_string_literal: true

require_relative "../../exit_record"
require_relative "descendants"
require_relative "watchdog"

module Ignis
  module Collective
    module CLI
      module Run
        # The processes of one job on this node, and what they are told. Each rank leads a session and a process group.
        class Job
          def initialize(command, nodes, role:)
            @command = command
            @nodes = nodes
            @role = role
            @pids = {}
            @rank_groups = []
            @told_to_end = Hash.new { |groups, signal| groups[signal] = [] }
            @exits = ExitRecord.new(nodes.ranks)
            @watchdog = Watchdog.new
            @descendants = Descendants.new
          end

          # The block gives a rank's +:in+, +:out+ and +:err+. The outputs are closed here once the rank has them.
          def start
            shared = variables
            @nodes.ranks.each_with_index do |rank, local_rank|
              own = { "RANK" => rank.to_s, "ROLE_RANK" => rank.to_s, "LOCAL_RANK" => local_rank.to_s }
              streams = yield rank, local_rank
              @pids[rank] = spawn_rank(shared.merge(own), streams)
              @watchdog.watch(@rank_groups += [@pids[rank]])
              streams.values_at(:out, :err).each(&:close)
            end
          end

          def running? = @pids.any?
          def running_ranks = @pids.keys

          # Whether any process of the job is alive, be it a rank or not.
          def alive? = running? || @descendants.groups.any?

          # The ranks that have ended since the last time, with their statuses.
          def reap
            @nodes.exits.each { |rank, *lost| @exits.add(rank, lost) }
            ended = @pids.transform_values { |pid| Process.wait2(pid, Process::WNOHANG)&.last }.compact
            causes_first(ended).each do |rank|
              @pids.delete(rank)
              @exits.add(rank)
              @nodes.tell_exit(rank, @exits.lost_by(rank))
            end
            # The number of a group that has emptied may be given to another process.
            @watchdog.watch(@rank_groups = @rank_groups.select { |group| signal_group(0, group) })
            ended
          end

          def reap_orphans = @descendants.reap(@pids.values)
          def complaint_of(rank) = @exits.complaint_of(rank)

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
            [@descendants, @watchdog, @exits].each(&:close)
          end

          private

          # Of ranks that are found ended at once, one may have left only because it lost another.
          def causes_first(statuses)
            statuses.keys.sort_by { |rank| [complaint_of(rank) ? 1 : 0, statuses[rank].success? ? 1 : 0, rank] }
          end

          def all_groups = @rank_groups | @descendants.groups

          # Returns whether there is such a group.
          def signal_group(name, group)
            Process.kill(name, -group)
            true
          rescue Errno::ESRCH, Errno::EPERM
            false
          end

          def variables
            @nodes.variables.merge("ROLE_NAME" => @role, "TORCHELASTIC_USE_AGENT_STORE" => "False",
                                   "IGNIS_MASTER" => nil, "IGNIS_EXITS" => @exits.path,
                                   "OMP_NUM_THREADS" => LauncherEnv.math_threads(@nodes.ranks.size))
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
            # Given as a pair, a program without arguments is not taken for a shell's command line.
            exec(variables, [program, program], *arguments, **streams) if Process.ppid == launcher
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
