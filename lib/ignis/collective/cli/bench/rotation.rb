# frozen_string_literal: true

module Ignis
  module Collective
    module CLI
      module Bench
        # Workloads of one case that take turns, so that each call is on other tensors than the last, as in training.
        class Rotation
          # Unless --tensors says how many there are, as many as keep a round of calls within the traffic.
          SETS = (2..16)
          TRAFFIC = 512 << 20

          attr_reader :workloads

          # The block makes a Workload.
          def initialize(sets)
            @workloads = [yield]
            sets ||= (TRAFFIC / [2 * @workloads.first.floor_bytes, 1].max).clamp(SETS)
            (sets - 1).times { @workloads << yield }
            @workloads.each(&:reset)
            @calls = 0
          end

          def call
            upcoming.call
            @calls += 1
          end

          def repeat(calls) = @workloads.one? ? @workloads.first.repeat(calls) : calls.times { call }

          # Readies the next call, for #count_wrong to check after it.
          def reset
            @checked = upcoming.tap(&:reset)
          end

          def count_wrong = @checked.count_wrong
          def free = @workloads.each(&:free)

          private

          def upcoming = @workloads[@calls % @workloads.size]
        end
      end
    end
  end
end
