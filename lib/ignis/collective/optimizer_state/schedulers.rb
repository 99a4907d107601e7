# frozen_string_literal: true

module Ignis
  module Collective
    class OptimizerState
      # How far the learning rate schedulers of one optimizer have come. An optimizer does not know its schedulers, so
      # they are looked up in the heap.
      class Schedulers
        COUNTERS = %i[@last_epoch @step_count].freeze

        # +optimizers+ are the objects that a scheduler may have been given.
        def initialize(optimizers)
          @optimizers = optimizers
        end

        # The counters of each, by a name that is the same in another run.
        def positions
          by_name.transform_values { |same| same.map { |one| COUNTERS.map { one.instance_variable_get(_1) } }.max }
        end

        # The class of each, with the settings of Torch.rb's own. Another's variables may change as it steps.
        def kinds
          GC.start if all.size > 1
          all.map do |scheduler|
            name = scheduler.class.name.to_s
            name.start_with?("Torch::") ? "#{name} #{settings(scheduler)}" : name
          end
        end

        def lacks?(positions) = positions.any? && by_name.empty?

        def restore(positions)
          by_name.each do |name, same|
            counters = positions[name] or next
            same.each { |one| COUNTERS.zip(counters) { |counter, value| one.instance_variable_set(counter, value) } }
          end
        end

        private

        def all
          ObjectSpace.each_object(::Torch::Optim::LRScheduler::LRScheduler).select do |scheduler|
            @optimizers.any? { |optimizer| optimizer.equal?(scheduler.instance_variable_get(:@optimizer)) }
          end
        end

        # Several of one class are told apart by their settings, once those that the program has dropped are gone.
        def by_name
          GC.start if all.map(&:class).tally.values.any? { |count| count > 1 }
          all.group_by(&:class).flat_map do |kind, same|
            same.one? ? [[kind.name.to_s, same]] : same.group_by { |one| "#{kind.name} #{settings(one)}" }.to_a
          end.sort_by(&:first).to_h
        end

        # A lambda counts by its first values.
        def settings(scheduler)
          values = (scheduler.instance_variables - COUNTERS).flat_map { scheduler.instance_variable_get(_1) }
          values.grep(Numeric) + values.grep(Proc).flat_map { |rule| [rule.call(0), rule.call(1)] }
        end
      end
    end
  end
end
