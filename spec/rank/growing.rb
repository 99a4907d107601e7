# frozen_string_literal: true

# One process's part in a training job that grows. The members and the newcomers run the same code.

require_relative "training"

# Runs of several models, each beside one that knows nothing of other ranks.
class Job
  attr_reader :runs, :steps

  # Every process starts from other weights. +models+ has the keywords of each Run.
  def initialize(*models, **options)
    models = (models.empty? ? [{}] : models).map { { name: :AdamW, **options, **_1 } }
    @runs = models.map.with_index { |own, index| Run.new(own[:name], on: main_comm, seed: index + (9 * rank), **own.except(:name)) }
    @alone = models.map.with_index { |own, index| Run.new(own[:name], seed: index, norm: own[:norm]) }
    @steps = @steps_alone = 0
  end

  def run = runs.first

  def hand_over(**options)
    @steps = runs.map { _1.parallel.hand_over(optimizer: _1.optimizer, state: { "steps" => steps }, **options) }.last.fetch("steps")
  end

  # Takes more steps, and returns how far the models then are from those of one process that has taken them all.
  def train(count)
    count.times do
      runs.each { _1.step(share(rows_of(steps), main_comm)) }
      @steps += 1
    end
    (@steps_alone...steps).each { |step| @alone.each { _1.step(rows_of(step)) } }
    @steps_alone = steps
    runs.zip(@alone).map { |run, alone| run.distance(alone) }.max
  end
end

# Has this process die as it is about to make its call of that number among +names+, counted from now.
def die_at(number, names = %i[gather_strings broadcast! group])
  countdown = Module.new do
    names.each do |name|
      define_method(name) do |*arguments, **options, &block|
        Process.kill(:KILL, Process.pid) if (number -= 1).zero?
        super(*arguments, **options, &block)
      end
    end
  end
  comm.singleton_class.prepend(countdown)
end
