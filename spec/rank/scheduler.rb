# frozen_string_literal: true

# A small fiber scheduler. Fibers run in the order in which they became ready.
class Scheduler
  # Runs each job in a fiber of its own, and returns what they return or raise.
  def self.run(*jobs)
    outcomes = []
    Fiber.set_scheduler(new)
    jobs.each_with_index { |job, index| Fiber.schedule { outcomes[index] = outcome(&job) } }
    yield if block_given?
    Fiber.set_scheduler(nil)
    outcomes
  end

  def initialize = @wake_times = {}
  def fiber(&) = Fiber.new(blocking: false, &).tap(&:resume)

  def kernel_sleep(seconds = nil)
    @wake_times[Fiber.current] = now + (seconds || 3600)
    Fiber.yield
  end

  def block(_blocker, timeout) = kernel_sleep(timeout)
  def unblock(_blocker, fiber) = (@wake_times[fiber] = [@wake_times[fiber], now].min if @wake_times[fiber])
  def io_wait(_io, events, _timeout) = kernel_sleep(0.001).then { events }

  def fiber_interrupt(fiber, error)
    @wake_times.delete(fiber)
    fiber.raise(error)
  end

  def close
    until @wake_times.empty?
      fiber, time = @wake_times.min_by(&:last)
      next IO.select(nil, nil, nil, 0.0005) if time > now

      @wake_times.delete(fiber)
      fiber.resume
    end
  end
end
