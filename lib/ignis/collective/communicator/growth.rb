# frozen_string_literal: true

require_relative "entrance"

module Ignis
  module Collective
    class Communicator
      # How a running job admits more processes.
      module Growth
        # The seconds for which a newcomer may keep the job waiting at any one point.
        PATIENCE = 3

        # The address at which newcomers join, if there is one. A communicator from #split has none.
        def master = lineage.entrance&.master

        # Whether this process has come by Communicator.join, and the ranks have not changed since.
        def joined? = lineage.joined_at == lineage.changes

        # How many newcomers #grow would admit now. Every process calls it, and gets the same number. The job listens
        # for them from the first call on. +max_size+ limits its ranks, and defaults to IGNIS_MAX_RANKS.
        def waiting(max_size: nil) = @engine.waiting(*vacancy("waiting", max_size))

        # Ends this communicator, and returns a new one with the waiting processes as its last ranks. Every process
        # calls it. If none is waiting, or one dies or keeps the job waiting for +timeout+ seconds, it returns this one.
        def grow(max_size: nil, timeout: PATIENCE) = admit(nil, max_size, timeout)

        private

        # With a +name+, only the newcomers that have given it count.
        def admit(name, max_size, patience)
          grown = @engine.grow(*vacancy("grow", max_size), name, lineage.briefing, check_timeout(patience).to_f)
          return self unless grown

          end_companions
          sibling(*grown).tap { |communicator| lineage.continue_with(communicator) }
        end

        # The door, and the most ranks that the job may have.
        def vacancy(subject, max_size)
          refuse_in_group(subject)
          entrance = lineage.entrance or raise CommunicatorError, "A communicator from split cannot grow"
          most = max_size.nil? ? LauncherEnv.most_ranks : check_local_size(max_size, "max_size:")
          [entrance.door(@engine), most || Native::MAX_RANKS]
        end

        # Returns the communicator that this process gets in a running job, which one of +masters+ must lead to.
        def ask_to_join(masters, name: nil, timeout: self.timeout)
          unstarted = Native::Engine.new(devices, self.timeout.to_f, @engine.reproducible?)
          joined, briefing = unstarted.join(lineage.entrance.place(masters), name, timeout.to_f)
          sibling(*joined).tap { |communicator| lineage.join_with(communicator, briefing) }
        end

        def join_job(masters)
          lineage.exits = LauncherEnv.text("IGNIS_EXITS")
          ask_to_join(masters).tap { lineage.awaits_weights = lineage.last_model.positive? }
        end

        # The master address, and its port on each node.
        def entrances = [master, *@engine.hosts.map { |host| LauncherEnv.address(host, master[/\d+\z/].to_i) }].uniq

        # Leaves the address to the processes that go on.
        def close_door = (lineage.entrance&.close if lineage.communicator.equal?(self))
      end
      private_constant :Growth
    end
  end
end
