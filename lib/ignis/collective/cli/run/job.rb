# frozen_string_literal: true

require "socket"
require "tempfile"

module Ignis
  module Collective
    module CLI
      module Run
        # The processes of one job, and what they are told.
        class Job
          RUBY = [RbConfig.ruby, "-I", File.expand_path("../../../..", __dir__), "-r", "#{__dir__}/rank.rb"].freeze
          # The file of exits starts with a byte a rank: its place in the order of exits. Then comes a page a rank,
          # for the error through which another rank has made it fail.
          PAGE = 256

          def initialize(arguments, count)
            @arguments = arguments
            @count = count
            @pids = {}
            @port = reserve_port
            @exits = Tempfile.create("ignis-collective").tap { |file| File.unlink(file.path) }
            @exits.truncate(PAGE * (count + 1))
          end

          # Yields each rank with its two outputs.
          def start
            shared = variables
            @count.times do |rank|
              out, err = Array.new(2) { IO.pipe }
              own = %w[RANK LOCAL_RANK ROLE_RANK].to_h { |name| [name, rank.to_s] }
              input = rank.zero? ? :in : File::NULL
              @pids[rank] = spawn_rank(shared.merge(own), in: input, out: out.last, err: err.last)
              [out, err].each { |_, writer| writer.close }
              yield rank, out.first, err.first
            end
          end

          def running? = @pids.any?

          # The ranks that have ended since the last time, with their statuses.
          def reap
            ended = @pids.transform_values { |pid| Process.wait2(pid, Process::WNOHANG)&.last }.compact
            ended.each do |rank, status|
              pid = @pids.delete(rank)
              end_children(pid) unless status.success?
              @exits.pwrite((@count - @pids.size).chr, rank)
            end
          end

          # Nil unless the rank has failed because of another.
          def complaint_of(rank)
            @exits.pread(PAGE, PAGE * (rank + 1)).delete("\0").force_encoding(Encoding::UTF_8).scrub[/.+/]
          end

          # Signals the ranks, and the processes that they have started.
          def signal(name)
            @pids.each_value { |pid| Process.kill(name, Process.getpgid(pid) == pid ? -pid : pid) }
          end

          def close
            signal("KILL")
            @pids.each_value { |pid| Process.wait(pid) }.clear
            [@port, @exits].each(&:close)
          end

          private

          def end_children(pid)
            Process.kill("TERM", -pid)
          rescue Errno::ESRCH, Errno::EPERM
            nil
          end

          # Bound but not listening, so that only rank 0 can listen there, however late it starts.
          def reserve_port
            Socket.new(:INET, :STREAM).tap do |socket|
              socket.bind(Addrinfo.tcp("127.0.0.1", 0))
              socket.setsockopt(:SOCKET, :REUSEADDR, true)
            end
          end

          def variables
            token = ENV.fetch("IGNIS_TOKEN", "")
            { "MASTER_ADDR" => "127.0.0.1", "MASTER_PORT" => @port.local_address.ip_port.to_s,
              **%w[WORLD_SIZE LOCAL_WORLD_SIZE ROLE_WORLD_SIZE].to_h { |name| [name, @count.to_s] },
              "GROUP_RANK" => "0", "GROUP_WORLD_SIZE" => "1", "ROLE_NAME" => "default",
              "TORCHELASTIC_RUN_ID" => random_hex, "TORCHELASTIC_RESTART_COUNT" => "0",
              "TORCHELASTIC_MAX_RESTARTS" => "0", "TORCHELASTIC_USE_AGENT_STORE" => "False", "IGNIS_MASTER" => nil,
              "IGNIS_TOKEN" => token.empty? ? random_hex : token,
              "IGNIS_EXITS" => "/proc/#{Process.pid}/fd/#{@exits.fileno}", "OMP_NUM_THREADS" => math_threads }
          end

          # LibTorch and BLAS otherwise start a thread a core in every process, and those spin against each other.
          def math_threads = ENV.fetch("OMP_NUM_THREADS") { [Native.host_threads / @count, 1].max.to_s }

          def random_hex = Random.urandom(16).unpack1("H*")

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
