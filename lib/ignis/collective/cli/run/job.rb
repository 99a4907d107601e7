# frozen_string_literal: true

require "tempfile"

module Ignis
  module Collective
    module CLI
      module Run
        # The processes of one job on this node, and what they are told.
        class Job
          RUBY = [RbConfig.ruby, "-I", File.expand_path("../../../..", __dir__), "-r", "#{__dir__}/rank.rb"].freeze
          # The file of exits starts with a byte a rank: its place in the order of exits. Then comes a page a local
          # rank, for the error through which another rank has made it fail.
          PAGE = 256

          def initialize(arguments, nodes)
            @arguments = arguments
            @nodes = nodes
            @pids = {}
            @exited = []
            @exits = Tempfile.create("ignis-collective").tap { |file| File.unlink(file.path) }
            @exits.truncate(PAGE * (nodes.ranks.size + 1))
          end

          # Yields each rank with its two outputs.
          def start
            shared = variables
            @nodes.ranks.each_with_index do |rank, local_rank|
              out, err = Array.new(2) { IO.pipe }
              own = { "RANK" => rank.to_s, "ROLE_RANK" => rank.to_s, "LOCAL_RANK" => local_rank.to_s }
              input = local_rank.zero? ? :in : File::NULL
              @pids[rank] = spawn_rank(shared.merge(own), in: input, out: out.last, err: err.last)
              [out, err].each { |_, writer| writer.close }
              yield rank, out.first, err.first
            end
          end

          def running? = @pids.any?

          # The ranks that have ended since the last time, with their statuses.
          def reap
            @nodes.exits.each { |rank| record_exit(rank) }
            ended = @pids.transform_values { |pid| Process.wait2(pid, Process::WNOHANG)&.last }.compact
            ended.each do |rank, status|
              pid = @pids.delete(rank)
              end_children(pid) unless status.success?
              record_exit(rank)
              @nodes.tell_exit(rank)
            end
          end

          # Nil unless the rank has failed because of another.
          def complaint_of(rank)
            page = @exits.pread(PAGE, PAGE * (rank - @nodes.ranks.first + 1))
            page.delete("\0").force_encoding(Encoding::UTF_8).scrub[/.+/]
          end

          # Signals the ranks, and the processes that they have started.
          def signal(name)
            @pids.each_value { |pid| Process.kill(name, Process.getpgid(pid) == pid ? -pid : pid) }
          end

          def close
            signal("KILL")
            @pids.each_value { |pid| Process.wait(pid) }.clear
            @exits.close
          end

          private

          def end_children(pid)
            Process.kill("TERM", -pid)
          rescue Errno::ESRCH, Errno::EPERM
            nil
          end

          def record_exit(rank)
            @exits.pwrite((@exited << rank).size.chr, rank) unless @exited.include?(rank)
          end

          def variables
            { **@nodes.variables, "ROLE_NAME" => "default", "TORCHELASTIC_USE_AGENT_STORE" => "False",
                                  "IGNIS_MASTER" => nil, "IGNIS_EXITS" => "/proc/#{Process.pid}/fd/#{@exits.fileno}",
                                  "OMP_NUM_THREADS" => math_threads }
          end

          # LibTorch and BLAS otherwise start a thread a core in every process, and those spin against each other.
          def math_threads = ENV.fetch("OMP_NUM_THREADS") { [Native.host_threads / @nodes.ranks.size, 1].max.to_s }

          def spawn_rank(variables, **redirections)
            launcher = Process.pid
            fork do
              Native.die_with_parent
              Process.setsid
              exec(variables, *RUBY, *@arguments, **redirections) if Process.ppid == launcher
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
end
