# frozen_string_literal: true

require "socket"

module Ignis
  module Collective
    module CLI
      module Run
        # This launcher's place among those of a job. They meet at the master address, to add up their ranks, and stay
        # in touch to tell each other which have exited, and how each attempt at the job has gone.
        class Nodes
          # The ranks of this node, and how many all have.
          attr_reader :ranks, :world_size, :restarts, :max_restarts

          # +master+ is "HOST:PORT". Without it, a single node takes a free port on loopback. Without a +node_rank+,
          # nodes are numbered as they come. +name+ is the user's for the job, and +identity+ a JobIdentity, which
          # a launcher needs unless it is the only one.
          def initialize(count, nnodes: 1, node_rank: 0, master: nil, name: nil, identity: nil, timeout: 600,
                         max_restarts: 0)
            @port = reserve_port unless master
            @master = master || "127.0.0.1:#{@port.local_address.ip_port}"
            @name = name
            @max_restarts = max_restarts
            @restarts = 0
            @messages = Hash.new { |all, attempt| all[attempt] = [] }
            @gone = []
            @counts = introduce(count, [node_rank, nnodes, (@master if identity), identity], timeout)
            @world_size = @counts.sum
            @ranks = ranks_of(@node_rank)
            return if world_size <= Native::MAX_RANKS

            raise ArgumentError, "the nodes have #{world_size} ranks together, and #{Native::MAX_RANKS} is the limit"
          end

          # torchrun's, for every rank of this node.
          def variables
            host, _, port = @master.rpartition(":")
            { "MASTER_ADDR" => host.delete("[]"), "MASTER_PORT" => port, "WORLD_SIZE" => world_size,
              "ROLE_WORLD_SIZE" => world_size, "LOCAL_WORLD_SIZE" => ranks.size, "GROUP_RANK" => @node_rank,
              "GROUP_WORLD_SIZE" => @counts.size, "TORCHELASTIC_RUN_ID" => @name || @run_id,
              "TORCHELASTIC_RESTART_COUNT" => restarts, "TORCHELASTIC_MAX_RESTARTS" => max_restarts,
              "IGNIS_TOKEN" => @token, "IGNIS_JOB" => @name }.compact.transform_values(&:to_s)
          end

          def tell_exit(rank, lost) = tell([rank, *lost].join(","))
          def tell_failure = (tell("failing") if may_restart?)
          def tell_finish(generation) = tell("finished:#{generation}")

          # The generations in which members have exited with 0 on other nodes, as far as their launchers have told.
          def finishes = messages.filter_map { |_, word| word[/\Afinished:(\d+)/, 1]&.to_i }

          # Whether the job was running before this launcher came.
          def late? = false

          # Whether the job has a member on any node, given whether it has one on this.
          def job_running?(is_running_here) = is_running_here

          # The host at which the job was last seen, if this launcher has given up on reaching it.
          def lost_host = nil

          # The ranks of other nodes that have exited in this attempt, each followed by any ranks that made its start
          # fail. Those of a launcher that has gone all have exited.
          def exits
            told = messages.map(&:last).grep(/\A\d/).map { |word| word.split(",").map(&:to_i) }
            told + @gone.flat_map { |node| ranks_of(node).zip }
          end

          # Only if the job is going to be restarted for it.
          def failed_elsewhere? = messages.any? { |_, word| word == "failing" }

          # Ends an attempt, and waits for the other nodes to. Returns whether all go on to another.
          def restart?(succeeded, was_ended)
            return false if was_ended || !may_restart?

            tell(succeeded ? "succeeded" : "failed")
            sleep 0.01 until (outcomes = self.outcomes).size == @counts.size - 1 || (@gone - outcomes.keys).any?
            is_whole = outcomes.size == @counts.size - 1
            (is_whole && (!succeeded || outcomes.value?("failed"))).tap { |again| @restarts += 1 if again }
          end

          def close = [@port, @bootstrap].each { |held| held&.close }

          private

          def may_restart? = restarts < max_restarts
          def tell(word) = @bootstrap&.tell("#{restarts} #{word}")
          def outcomes = messages.select { |_, word| %w[succeeded failed].include?(word) }.to_h

          # What each node has said in this attempt. One may be an attempt ahead.
          def messages
            @bootstrap&.hear&.each do |node, text|
              text ? text.split.then { |attempt, word| @messages[attempt.to_i] << [node, word] } : @gone |= [node]
            end
            @messages[restarts]
          end

          # Returns each node's number of ranks.
          def introduce(count, place, timeout)
            words = meet(place, timeout, [count, max_restarts, *own_details].join(" ")).map(&:split)
            raise ArgumentError, "the nodes must agree on --replace" unless words.map(&:size).uniq.one?

            counts, limits, run_ids, @hosts = words.transpose
            @run_id = run_ids.first
            @token = LauncherEnv.text("IGNIS_TOKEN") || (place.last ? Native.derive_token(@run_id) : random_hex)
            limits = limits.map(&:to_i)
            raise ArgumentError, "the nodes must agree on --max-restarts, but have #{limits}" unless limits.uniq.one?

            counts.map(&:to_i)
          end

          # The run's id, of which node 0's counts. ElasticNodes adds this node's host.
          def own_details = [random_hex]

          def ranks_of(node) = @counts.first(node).sum.then { |first| first...(first + @counts[node]) }

          def random_hex = Random.urandom(16).unpack1("H*")

          # Every node's word.
          def meet((node_rank, nnodes, master, identity), timeout, word)
            place = [node_rank || 0, nnodes, master, identity, nil, true, VERSION]
            @bootstrap, @node_rank, words =
              Native::Bootstrap.open(place, node_rank.nil?, keeps_address?, timeout.to_f, word)
            words || come_late(nnodes, word)
          rescue Error => e
            message = e.message.gsub(/(?<=\A| )[Rr]ank(?=s? )/, "Rank" => "Node", "rank" => "node")
            raise e.class, message.sub("MASTER_PORT", "port in --master").sub(/world_size (\d+) \(\w+\)/, '--nnodes \1')
          end

          def keeps_address? = false

          def come_late(_nnodes, _word)
            raise CommunicatorError, "the job at #{@master} is running already. Only --nnodes MIN:MAX adds nodes"
          end

          # Bound but not listening, so that only rank 0 can listen there, however late it starts.
          def reserve_port
            Socket.new(:INET, :STREAM).tap do |socket|
              # gVisor reads the option only as the socket is bound.
              socket.setsockopt(:SOCKET, :REUSEADDR, true)
              socket.bind(Addrinfo.tcp("127.0.0.1", 0))
            end
          end
        end
      end
    end
  end
end
