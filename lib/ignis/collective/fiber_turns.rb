# frozen_string_literal: true

module Ignis
  module Collective
    # Keeps the calls that a thread's fibers make on one communicator in the same order in every process.
    #
    # A call lets other fibers run only in the processes that have to wait. If those fibers could make their calls then,
    # the processes would pair different calls. So a fiber keeps its turn through our waits, and loses it only when it
    # waits for something else or ends. The others then follow in the order in which they came.
    class FiberTurns
      VARIABLE = :ignis_collective_fiber_turns

      class << self
        # Runs the block in the current fiber's turn on +subject+.
        def take(subject, &) = Fiber.current_scheduler ? of(subject).take(&) : yield

        # Runs the block, and keeps the turn meanwhile unless another fiber has it.
        def keep(subject, &) = subject && Fiber.current_scheduler ? of(subject).keep(&) : yield

        private

        def of(subject)
          all = Thread.current.thread_variable_get(VARIABLE) || Thread.current.thread_variable_set(VARIABLE, {})
          all[subject] ||= new { all.delete(subject) }
        end
      end

      # The block is called once no fiber has the turn or wants it.
      def initialize(&on_idle)
        @on_idle = on_idle
        @owner = Fiber.current
        @holds = 0
        @line = []
      end

      def take(&)
        wait_in_line unless owned?
        hold(&)
      end

      def keep(&) = owned? ? hold(&) : yield

      private

      def owned? = @owner == Fiber.current

      def hold
        @holds += 1
        yield
      ensure
        @holds -= 1
        pass_on
      end

      # A fiber gets to run only while the owner is suspended. Without a hold, the owner is so of its own accord.
      def wait_in_line
        @line << (bell = Thread::Queue.new)
        bell.pop until @line.first == bell && @holds.zero?
        @owner = Fiber.current
      ensure
        @line.delete(bell)
        pass_on unless owned?
      end

      def pass_on
        return unless @holds.zero?

        @line.empty? ? @on_idle.call : @line.first.push(nil)
      end
    end
    private_constant :FiberTurns
  end
end
