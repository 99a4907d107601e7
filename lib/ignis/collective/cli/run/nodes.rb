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

          # +master+ is "HOST:PORT". Without it, a single node takes a free port on loopback.
          def initialize(count, nnodes: 1, node_rank: 0, master: nil, timeout: 600, max_restarts: 0)
            @port = reserve_port unless master
            @master = master || "127.0.0.1:#{@port.local_address.ip_port}"
            @node_rank = node_rank
            @max_restarts = max_restarts
            @restarts = 0
            @news = Hash.new { |all, attempt| all[attempt] = [] }
            @gone = []
            @counts = introduce(count, nnodes, timeout)
            @world_size = @counts.sum
            @ranks = ranks_of(node_rank)
            return if world_size <= Native::MAX_RANKS

            raise ArgumentError, "the nodes have #{world_size} ranks together, and #{Native::MAX_RANKS} is the limit"
          end

          # torchrun's, for every rank of this node.
          def variables
            host, _, port = @master.rpartition(":")
            token = ENV.fetch("IGNIS_TOKEN", "")
            { "MASTER_ADDR" => host.delete("[]"), "MASTER_PORT" => port, "WORLD_SIZE" => world_size,
              "ROLE_WORLD_SIZE" => world_size, "LOCAL_WORLD_SIZE" => ranks.size, "GROUP_RANK" => @node_rank,
              "GROUP_WORLD_SIZE" => @counts.size, "TORCHELASTIC_RUN_ID" => @run_id,
              "TORCHELASTIC_RESTART_COUNT" => restarts, "TORCHELASTIC_MAX_RESTARTS" => max_restarts,
              "IGNIS_TOKEN" => token.empty? ? @token : token }.transform_values(&:to_s)
          end

          def tell_exit(rank) = tell(rank)
          def tell_failure = (tell("failing") if may_restart?)

          # The ranks of other nodes that have exited in this attempt. Those of a launcher that has gone all have.
          def exits
            news.filter_map { |_, word| Integer(word, exception: false) } + @gone.flat_map { ranks_of(_1).to_a }
          end

          # Only if the job is going to be restarted for it.
          def failed_elsewhere? = news.any? { |_, word| word == "failing" }

          # Ends an attempt, and waits for the other nodes to. Returns whether all go on to another.
          def restart?(succeeded, was_ended)
            return false if was_ended || !may_restart?

            tell(succeeded ? "succeeded" : "failed")
            sleep 0.01 until (outcomes = self.outcomes).size == @counts.size - 1 || (@gone - outcomes.keys).any?
            is_whole = outcomes.size == @counts.size - 1
            (is_whole && (!succeeded || outcomes.value?("failed"))).tap { |again| @restarts += 1 if again }
          end

          def close = [@port, @meeting].each { |held| held&.close }

          private

          def may_restart? = restarts < max_restarts
          def tell(word) = @meeting.tell("#{restarts} #{word}")
          def outcomes = news.select { |_, word| %w[succeeded failed].include?(word) }.to_h

          # What each node has said in this attempt. One may be an attempt ahead.
          def news
            @meeting.hear.each do |node, text|
              text ? text.split.then { |attempt, word| @news[attempt.to_i] << [node, word] } : @gone |= [node]
            end
            @news[restarts]
          end

          # Returns each node's number of ranks.
          def introduce(count, nnodes, timeout)
            own = [count, max_restarts, *(Array.new(2) { random_hex } if @node_rank.zero?)].join(" ")
            words = meet(nnodes, timeout, own).map(&:split)
            _, _, @run_id, @token = words.first
            limits = words.map { |word| word[1].to_i }
            raise ArgumentError, "the nodes must agree on --max-restarts, but have #{limits}" unless limits.uniq.one?

            words.map { |word| word.first.to_i }
          end

          def ranks_of(node) = @counts.first(node).sum.then { |first| first...(first + @counts[node]) }

          def random_hex = Random.urandom(16).unpack1("H*")

          # Every node's word.
          def meet(nnodes, timeout, word)
            place = [@node_rank, nnodes, (@master if nnodes > 1), "launchers", nil, true, VERSION]
            @meeting, words = Native::Meeting.open(place, timeout.to_f, word)
            words
          rescue Error => e
            message = e.message.gsub("Rank", "Node").gsub("rank", "node").sub("MASTER_PORT", "port in --master")
            raise e.class, message.sub(/world_size (\d+) \(\w+\)/, '--nnodes \1')
          end

          # Bound but not listening, so that only rank 0 can listen there, however late it starts.
          def reserve_port
            Socket.new(:INET, :STREAM).tap do |socket|
              socket.bind(Addrinfo.tcp("127.0.0.1", 0))
              socket.setsockopt(:SOCKET, :REUSEADDR, true)
            end
          end
        end
      end
    end
  end
end
