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
            hosts.map { |host| Thread.new { host if answers?(host, port) } }.filter_map(&:value).first
          end

          def self.answers?(host, port)
            Socket.tcp(host, port, connect_timeout: CONNECT_TIMEOUT) { true }
          rescue SocketError, SystemCallError, IOError
            false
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

          def close
            @own&.close
            @search&.kill
            @own = @search = nil
          end

          private

          def now = Process.clock_gettime(Process::CLOCK_MONOTONIC)

          def await_silence
            answered_at = now
            host = nil
            while now < answered_at + PATIENCE
              sleep INTERVAL
              host = Doors.find(@hosts, @port) unless host && Doors.answers?(host, @port)
              answered_at = now if host
            end
          end
        end
      end
    end
  end
end
