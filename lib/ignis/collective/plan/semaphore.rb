# frozen_string_literal: true

module Ignis
  module Collective
    class Plan
      # A count that the thread blocks of one rank share. It lasts from call to call.
      class Semaphore
        def initialize(program, rank, number)
          @program = program
          @rank = rank
          @number = number
        end

        # Waits until the count is positive, and takes one.
        def acquire(tb: 0, data_sync: :both) = @program.add(@rank, tb, { op: :acquire, semaphore: @number }, data_sync:)

        def release(tb: 0, data_sync: :both) = @program.add(@rank, tb, { op: :release, semaphore: @number }, data_sync:)

        def inspect = "#<semaphore #{@number} of #{@rank}>"
      end
    end
  end
end
