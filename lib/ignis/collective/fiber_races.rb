# frozen_string_literal: true

module Ignis
  module Collective
    # Notices two fibers of a thread whose calls could be in another order in another process.
    #
    # A call lets other fibers run only in the processes that have to wait. So if one fiber makes a call while another
    # waits, which of them comes first depends on who was late, and the processes could pair different calls. Queueing
    # the second would not mend that, since it has already overtaken whatever waits for the first.
    #
    # The fiber that waits may also get to the same channel only later, and nothing can tell before then.
    #
    # A call's +channels+ are lists of what it is ordered in: the pairs of ranks of its messages, or +:collectives+.
    module FiberRaces
      # +overtaken+ has the channels that other fibers have used during any of this fiber's waits.
      Wait = Struct.new(:channels, :fiber, :overtaken)
      COLLECTIVES = [%i[collectives].freeze].freeze
      WAITS = :ignis_collective_fiber_waits
      OVERTAKEN = :ignis_collective_fiber_overtaken

      class << self
        # Records a call on these channels of +subject+. Returns +:waiting+ if another fiber waits on one of them, and
        # +:overtaken+ if another has used one while this fiber was waiting.
        def begin_call(subject, channels)
          used = keys(subject, channels)
          others = waits.reject { |wait| wait.fiber == Fiber.current }
          return :waiting if others.any? { |wait| wait.channels.intersect?(used) }
          return :overtaken if used.count { |key| overtaken.delete(key) }.positive?

          others.product(used) { |wait, key| wait.overtaken[key] = true }
          nil
        end

        # Runs a block in which the current fiber may wait on those channels.
        def watch(subject, channels)
          return yield unless Fiber.current_scheduler

          waits << (own = Wait.new(keys(subject, channels), Fiber.current, overtaken))
          yield
        ensure
          waits.delete_if { |wait| wait.equal?(own) } if own
        end

        # The engine calls this from any wait, to let the other fibers run.
        def pause = watch(nil, []) { Fiber.scheduler.kernel_sleep(0) }

        private

        # A fiber may outlive many communicators, so a key does not hold on to its subject.
        def keys(subject, channels) = [subject.hash].product(channels.flatten(1))

        def waits = Thread.current.thread_variable_get(WAITS) || Thread.current.thread_variable_set(WAITS, [])
        def overtaken = Thread.current[OVERTAKEN] ||= {}
      end
    end
    private_constant :FiberRaces
  end
end
