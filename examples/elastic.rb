# frozen_string_literal: true

# Trains on four processes, and goes on when one is killed. The others shrink, and take the step and the weights of
# whoever has got furthest.
#
#   ruby examples/elastic.rb FILE.csv [--ranks 4] [--epochs 15] [--victim RANK|none] [--at STEP]
#   ignis-collective run -n 4 --keep-going examples/elastic.rb FILE.csv
#
# The victim sends itself SIGKILL, so the launcher's status is 137. With `--victim none`, kill any of the processes
# yourself, once their ids are printed.

require "optparse"
require_relative "../lib/ignis/collective"
require_relative "support/dataset"
require_relative "support/network"

C = Ignis::Collective

# One process's copy of the network.
class Trainer
  BATCH = 64

  def initialize(data, epochs)
    @comm = C::Communicator.from_env(device: :cpu)
    @network = Network.new(data.features, data.classes)
    @batches = (1..epochs).flat_map { data.training.shuffle(random: Random.new(_1)).each_slice(BATCH).to_a }
    @gradient = C::Buffer.zeros(@network.size)
    @step = 0
    say "training in the processes #{@comm.all_gather_object(Process.pid).join(", ")}"
  end

  # Yields before each step.
  def train
    while @step < @batches.size
      begin
        yield @step, @batches.size
        learn(@batches[@step])
      rescue C::PeerLostError => e
        regroup(e)
      end
    end
    @network
  end

  def say(text) = (puts text if @comm.rank.zero?)

  private

  def now = Process.clock_gettime(Process::CLOCK_MONOTONIC)

  # A failed call leaves its tensor undefined, so the network changes only afterwards.
  def learn(batch)
    _, gradient = @network.loss_and_gradient(batch[*@comm.shard_range(batch.size, @comm.rank)], 1.0 / batch.size)
    @asked_at = now
    @network.step(@comm.all_reduce(@gradient.copy_from(gradient)).to_a)
    @step += 1
  end

  # The last call may have ended well for some, who are then a step ahead.
  def regroup(loss)
    @comm = @comm.shrink
    steps = @comm.all_gather_object(@step)
    state = @comm.broadcast!(C::Buffer.from(@network.state, dtype: :float64), root: steps.index(steps.max))
    @network.state = state.to_a
    @step = steps.max
    say format("lost rank %<lost>s; %<size>d ranks go on from step %<step>d, after a pause of %<pause>.3f s",
               lost: loss.ranks.join(", "), size: @comm.size, step: @step, pause: now - @asked_at)
  rescue C::PeerLostError
    retry
  end
end

def options_from(arguments)
  options = { ranks: 4, epochs: 15, victim: "2" }
  parser = OptionParser.new("Usage: elastic.rb FILE.csv [options]") do |flags|
    flags.on("--ranks N", OptionParser::DecimalInteger, "processes, if there is no launcher (4)")
    flags.on("--epochs N", OptionParser::DecimalInteger, "passes over the training rows (15)")
    flags.on("--victim RANK", /\A(?:none|\d+)\z/, "the rank that is killed, or none (2)")
    flags.on("--at STEP", OptionParser::DecimalInteger, "the step at which it is (a third of the way)")
  end
  files = parser.parse(arguments, into: options)
  abort parser.help unless files.one? && options[:epochs].positive? && options[:ranks].between?(1, 64)
  options.merge(file: files.first)
end

# Starts this script once a rank. Returns whether all that were not killed have finished.
def launch(ranks)
  shared = { "WORLD_SIZE" => ranks.to_s, "IGNIS_MASTER" => "@elastic-#{Random.urandom(8).unpack1("H*")}" }
  pids = Array.new(ranks) { |rank| spawn(shared.merge("RANK" => rank.to_s), RbConfig.ruby, __FILE__, *ARGV) }
  survivors = pids.map { |pid| Process.wait2(pid).last }.reject(&:signaled?)
  survivors.any? && survivors.all?(&:success?)
end

begin
  $stdout.sync = true
  options = options_from(ARGV)
  data = Dataset.new(options[:file])
  exit launch(options[:ranks]) unless ENV.key?("WORLD_SIZE")

  trainer = Trainer.new(data, options[:epochs])
  network = trainer.train do |step, steps|
    Process.kill("KILL", Process.pid) if options[:victim] == ENV.fetch("RANK") && step == options.fetch(:at, steps / 3)
  end
  puts "weights #{network.digest}"
  trainer.say(data.score { |inputs| network.predict(inputs) })
rescue NumberTable::Error, OptionParser::ParseError, ArgumentError, C::Error => e
  abort "elastic.rb: #{e.message}"
end
