# frozen_string_literal: true

# The least that Ruby accepts as a fiber scheduler. It has only timers, so a fiber that waits for anything else polls.
class Scheduler
  # Runs each job in a fiber of its own, and returns what they return or raise.
  def self.run(*jobs)
    outcomes = []
    Fiber.set_scheduler(new)
    jobs.each_with_index { |job, index| Fiber.schedule { outcomes[index] = outcome(&job) } }
    Fiber.set_scheduler(nil)
    outcomes
  end

  def initialize = @wake_times = {}
  def fiber(&) = Fiber.new(blocking: false, &).tap(&:resume)

  def kernel_sleep(seconds)
    @wake_times[Fiber.current] = now + seconds
    Fiber.yield
  end

  def block(*) = kernel_sleep(0.001)
  def unblock(*) = nil
  def io_wait(_io, events, _timeout) = kernel_sleep(0.001).then { events }

  def interrupt(fiber, error)
    @wake_times.delete(fiber)
    fiber.raise(error)
  end

  def close
    until @wake_times.empty?
      fiber, time = @wake_times.min_by(&:last)
      IO.select(nil, nil, nil, [time - now, 0].max)
      @wake_times.delete(fiber)
      fiber.resume
    end
  end
end
