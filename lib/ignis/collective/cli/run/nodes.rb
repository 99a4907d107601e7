# frozen_string_literal: true

require "socket"

module Ignis
  module Collective
    module CLI
      module Run
        # This launcher's place among those of a job. They meet at the master address, to add up their ranks, and stay
        # in touch to tell each other which have exited.
        class Nodes
          # The ranks of this node, and how many all have.
          attr_reader :ranks, :world_size

          # +master+ is "HOST:PORT". Without it, a single node takes a free port on loopback.
          def initialize(count, nnodes: 1, node_rank: 0, master: nil, timeout: 600)
            @port = reserve_port unless master
            @master = master || "127.0.0.1:#{@port.local_address.ip_port}"
            @node_rank = node_rank
            words = meet(nnodes, timeout, [count, *(Array.new(2) { random_hex } if node_rank.zero?)].join(" "))
            _, @run_id, @token = words.first.split
            @counts = words.map(&:to_i)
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
              "IGNIS_TOKEN" => token.empty? ? @token : token }.transform_values(&:to_s)
          end

          def tell_exit(rank) = @meeting.tell(rank.to_s)

          # The ranks of other nodes that have exited since the last time. Those of a launcher that has gone all have.
          def exits = @meeting.hear.flat_map { |node, rank| rank ? [rank.to_i] : ranks_of(node).to_a }

          def close = [@port, @meeting].each { |held| held&.close }

          private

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
