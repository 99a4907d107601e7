# frozen_string_literal: true

module Ignis
  module Collective
    module CLI
      class Check
        # The benchmark's workload of one case. Each has numbers of its own, so that what an earlier call has left in a
        # slot or a cache cannot pass for a result.
        class Workload < Bench::Workload
          # +number+ is the case's in its list. +stream+ is nil on the host.
          def initialize(comm, checked, number, stream)
            @first_index = number * (comm.size + 3)
            @stream = (stream if checked.foreign)
            memory = { offset: 0, unalign: 0, foreign: checked.foreign && !stream }
            super(comm, checked.call, memory, { algorithm: checked.algorithm, stream: @stream }, {})
          end

          # Makes the call, and returns how many of this process's elements are wrong.
          def check
            reset
            call
            @stream&.synchronize
            count_wrong
          ensure
            free
          end

          private

          def pattern(rank, index = 0) = super(rank, @first_index + index)

          # Once its address is taken, a Buffer on a GPU travels as another library's memory does. That needs no Fiddle,
          # and no call to one vendor's driver.
          def allocate(rank, size) = super.tap { |buffer| buffer.address if @stream }
        end
      end
    end
  end
end
