# frozen_string_literal: true

require_relative "doors"
require_relative "nodes"

module Ignis
  module Collective
    module CLI
      module Run
        # The nodes of a job that processes may join. The launchers keep the master's port for their Doors, and so the
        # ranks take the next one.
        class ElasticNodes < Nodes
          # Stands for a host that no other node could reach.
          NO_HOST = "-"

          # With +max_nodes+, launchers may also come after the first +nnodes+ have started the job. If it is
          # running at one of the +peers+, that host stands in for the master's.
          def initialize(count, master:, identity:, max_nodes: nil, peers: [], **options)
            host, _, port = master.rpartition(":")
            @door_port = port.to_i
            @given_hosts = [Doors.find(peers, @door_port), host.delete("[]"), *peers].compact
            master = LauncherEnv.address(@given_hosts.first, @door_port)
            @identity = identity
            @max_nodes = max_nodes
            @is_late = false
            super(count, master:, identity:, **options)
          end

          def variables
            masters = hosts.map { |host| LauncherEnv.address(host, @door_port + 1) }.join(",")
            own = { "MASTER_PORT" => @door_port + 1, "IGNIS_MASTERS" => masters, "IGNIS_MAX_RANKS" => max_ranks }
            super.merge(own.compact.transform_values(&:to_s))
          end

          def late? = @is_late

          def job_running?(is_running_here)
            is_running_here ? @doors.open : @doors.leave
            is_running_here || !@doors.all_closed?
          end

          def lost_host = @doors.lost_host

          def close
            @doors.close
            super
          end

          private

          def introduce(...)
            super.tap do
              @doors = Doors.new([Native::ANY_RANK, 0, @master, @identity, nil, true, VERSION], hosts, @door_port)
              @doors.open(@bootstrap) unless late?
            end
          end

          def keeps_address? = true

          # The master's first, then the peers and the nodes that this launcher has met.
          def hosts = (@given_hosts | @hosts) - [NO_HOST]
          def max_ranks = ([@max_nodes * ranks.size, LauncherEnv.most_ranks || Native::MAX_RANKS].min if @max_nodes)

          # The ranks' token is derived from the run's id, so a late launcher must be able to compute that.
          def own_details = [@max_nodes ? shared_id : random_hex, own_host]
          def shared_id = @identity.dig(0, 0)[0, 32]

          # This node's address on the way to the master. To connect a UDP socket sends nothing.
          def own_host
            address = Addrinfo.udp(@given_hosts.first, @door_port).connect(&:local_address)
            address.ipv4_loopback? || address.ipv6_loopback? ? NO_HOST : address.ip_address
          rescue SocketError, SystemCallError
            NO_HOST
          end

          def meet(...)
            super
          rescue CommunicatorError => e
            raise unless @max_nodes && e.message.include?("another job of yours")

            raise e.class, "#{e.message} Nodes that come and go also need the same --nnodes and -n."
          end

          # A late launcher cannot know how the job has grown, and so takes itself for the first that has come late.
          def come_late(nnodes, word)
            return super unless @max_nodes

            @is_late = true
            @node_rank = nnodes
            [word] * (nnodes + 1)
          end
        end
      end
    end
  end
end
