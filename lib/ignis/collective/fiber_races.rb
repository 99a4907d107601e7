# frozen_string_literal: true

module Ignis
  module Collective
    # Notices two fibers of a thread whose calls could be in another order in another process.
    #
    # A call lets other fibers run only in the processes that have to wait. So if one fiber makes a call while another
    # waits, which of them comes first depends on who was late, and the processes could pair different calls. Queueing
    # the second would not mend that, since it has already overtaken whatever waits for the first.
    #
    # A call's +channels+ are lists of what it is ordered in: the pairs of ranks of its messages, or +:collectives+.
    module FiberRaces
      Wait = Struct.new(:subject, :channels, :fiber)
      COLLECTIVES = [%i[collectives].freeze].freeze
      VARIABLE = :ignis_collective_fiber_waits

      class << self
        # Whether another fiber waits on any of these channels of +subject+.
        def race?(subject, channels)
          others = waits.select { |wait| wait.subject == subject && wait.fiber != Fiber.current }
          others.flat_map(&:channels).intersect?(channels.flatten(1))
        end

        # Runs a block in which the current fiber may wait on those channels.
        def watch(subject, channels)
          return yield unless Fiber.current_scheduler

          waits << (own = Wait.new(subject, channels.flatten(1), Fiber.current))
          yield
        ensure
          waits.delete_if { |wait| wait.equal?(own) } if own
        end

        private

        def waits = Thread.current.thread_variable_get(VARIABLE) || Thread.current.thread_variable_set(VARIABLE, [])
      end
    end
    private_constant :FiberRaces
  end
end
