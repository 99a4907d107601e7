# frozen_string_literal: true

require "socket"

module Ignis
  module Collective
    module CLI
      module Run
        # A launcher keeps a door open at the master's port while its node has a member of the job. The door tells a
        # late launcher that the job is running. Once no node has one, the job is over, whichever node was the last.
        class Doors
          INTERVAL = 0.25
          CONNECT_TIMEOUT = 1
          # The seconds for which no door must answer. One may be about to open, for a process that was just admitted.
          PATIENCE = 3

          # One of the +hosts+ at whose +port+ something listens. All are tried at once, as a dead one is slow to tell.
          def self.find(hosts, port)
            hosts.map { |host| Thread.new { host if knock(host, port) == :open } }.filter_map(&:value).first
          end

          def self.knock(host, port)
            Socket.tcp(host, port, connect_timeout: CONNECT_TIMEOUT) { :open }
          rescue Errno::ECONNREFUSED
            :closed
          rescue SocketError, SystemCallError, IOError
            :unreachable
          end

          # +place+ is for this launcher's own door. The others are at +port+ of the +hosts+.
          def initialize(place, hosts, port)
            @place = place
            @hosts = hosts
            @port = port
            @own = @search = nil
          end

          # It takes over the port from the launchers' +start+, so that no other can begin a second job there meanwhile.
          def open(start = nil)
            return if @own

            close
            @own = Native::Door.of_launcher(@place, start)
          end

          # Closes this launcher's door, and watches the others in a thread.
          def leave
            return if @search

            close
            @search = Thread.new { await_silence }
          end

          def all_closed? = !@search.nil? && !@search.alive?

          # The host that had the last open door, if it has become unreachable. The job may then still be running.
          def lost_host = (@search.value if all_closed?)

          def close
            @own&.close
            @search&.kill
            @own = @search = nil
          end

          private

          # Returns the lost host, if any. A link may be down for as long as the job's members would put up with.
          def await_silence
            answered_at = Clock.now
            host = nil
            loop do
              sleep INTERVAL
              state = host && Doors.knock(host, @port)
              if (found = state == :open ? host : Doors.find(@hosts, @port))
                host = found
                answered_at = Clock.now
              elsif Clock.now > answered_at + PATIENCE + (state == :unreachable ? Native::Door.link_timeout : 0)
                return (host if state == :unreachable)
              end
            end
          end
        end
      end
    end
  end
end
