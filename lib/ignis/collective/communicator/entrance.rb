# frozen_string_literal: true

module Ignis
  module Collective
    class Communicator
      # Where newcomers reach a job. Its door is made when the job first asks for them, and outlasts shrink and grow.
      class Entrance
        ADDRESS = /\A(@.+|.+:0*[1-9]\d{0,4})\z/

        # Returns the +master+ that was given, or else the launcher's. +user+ names what needs it.
        def self.address(master, user)
          master ||= LauncherEnv.master
          raise ArgumentError, "#{user} needs master: \"HOST:PORT\", or MASTER_ADDR and MASTER_PORT" unless master
          return master if master.is_a?(String) && master.valid_encoding? && master.match?(ADDRESS)

          raise ArgumentError, "master: or IGNIS_MASTER must be \"HOST:PORT\", got #{master.inspect}"
        end

        # A process that has started alone has needed neither a +master+ nor a +job+ so far.
        def initialize(master, job)
          @master = master
          @job = job
          @door = nil
        end

        def master = @master ||= LauncherEnv.master
        def door(engine) = @door ||= engine.door(place([Entrance.address(master, "A job that grows")]))

        # As the engine takes it, for a newcomer that tries each of +masters+.
        def place(masters)
          @job ||= JobIdentity.of_process(0, 1)
          [Native::ANY_RANK, 0, masters.join(","), @job, nil, LauncherEnv.spread?, VERSION]
        end

        def close
          @door&.close
          @door = nil
        end
      end
      private_constant :Entrance
    end
  end
end
