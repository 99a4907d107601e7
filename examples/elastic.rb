# frozen_string_literal: true

# Trains on four processes, of which one is killed. The others shrink and go on, and admit a new process as soon as it
# has started. After each change, all take the step and the weights of whoever has got furthest.
#
#   ruby examples/elastic.rb FILE.csv [--ranks 4] [--epochs 15] [--victim RANK|none] [--at STEP] [--wait 5]
#   ignis-collective run -n 4 --replace examples/elastic.rb FILE.csv
#
# With `--keep-going` in place of `--replace`, three finish, and the launcher's status is the victim's 137. With
# `--victim none`, kill any of the processes yourself, once their ids are printed.

require "optparse"
require_relative "../lib/ignis/collective"
require_relative "support/dataset"
require_relative "support/network"

C = Ignis::Collective

# One process's copy of the network.
class Trainer
  BATCH = 64

  def initialize(data, epochs, wait)
    @network = Network.new(data.features, data.classes)
    @batches = (1..epochs).flat_map { data.training.shuffle(random: Random.new(_1)).each_slice(BATCH).to_a }
    @gradient = C::Buffer.zeros(@network.size)
    @wait = wait
    @step = 0
    # A newcomer joins here. It has done its slow work by now, for which the others would have to pause.
    @comm = C::Communicator.from_env(device: :cpu, timeout: 30)
    @is_newcomer = @comm.joined?
    @full_size = @comm.size
    @paused_at = now
    say "training in the processes #{@comm.all_gather_object(Process.pid).join(", ")}" unless @is_newcomer
  end

  # Yields before each step, except in a newcomer.
  def train
    surviving { catch_up("a newcomer") } if @is_newcomer
    until surviving { finished? }
      surviving do
        yield @step, @batches.size unless @is_newcomer || @step == @batches.size
        @step < @batches.size ? learn(@batches[@step]) : sleep(0.01)
        # This comes last, since a newcomer enters the loop at its top.
        admit
      end
    end
    @network
  end

  def say(text) = (puts text if @comm.rank.zero?)

  private

  def now = Process.clock_gettime(Process::CLOCK_MONOTONIC)

  # Returns nil if a process is lost during the block.
  def surviving
    yield
  rescue C::PeerLostError => e
    regroup(e)
    nil
  end

  # A short run may end before a new process has started, so the others wait a little for one. Rank 0 keeps the time.
  def finished?
    return false if @step < @batches.size

    @deadline ||= now + @wait
    @paused_at = now
    @comm.size >= @full_size || @comm.broadcast_object(now > @deadline)
  end

  # A failed call leaves its tensor undefined, so the network changes only afterwards.
  def learn(batch)
    _, gradient = @network.loss_and_gradient(batch[*@comm.shard_range(batch.size, @comm.rank)], 1.0 / batch.size)
    @paused_at = now
    @network.step(@comm.all_reduce(@gradient.copy_from(gradient)).to_a)
    @step += 1
  end

  def admit
    @paused_at = now
    return if @comm.waiting.zero?

    size = @comm.size
    @comm = @comm.grow
    catch_up("admitted rank #{[*size...@comm.size].join(", ")}") if @comm.size > size
  end

  def regroup(loss)
    @comm = @comm.shrink
    catch_up("lost rank #{loss.ranks.join(", ")}")
  rescue C::PeerLostError
    retry
  end

  # A newcomer is at step 0. After a loss, the last call may have ended well for some, who are then a step ahead.
  def catch_up(event)
    steps, sizes = @comm.all_gather_object([@step, @full_size]).transpose
    state = @comm.broadcast!(C::Buffer.from(@network.state, dtype: :float64), root: steps.index(steps.max))
    @network.state = state.to_a
    @step = steps.max
    @full_size = sizes.max
    say format("%<event>s; %<size>d ranks go on from step %<step>d, after a pause of %<pause>.3f s",
               event:, size: @comm.size, step: @step, pause: now - @paused_at)
  end
end

def options_from(arguments)
  options = { ranks: 4, epochs: 15, victim: "2", wait: 5 }
  parser = OptionParser.new("Usage: elastic.rb FILE.csv [options]") do |flags|
    flags.on("--ranks N", OptionParser::DecimalInteger, "processes, if there is no launcher (4)")
    flags.on("--epochs N", OptionParser::DecimalInteger, "passes over the training rows (15)")
    flags.on("--victim RANK", /\A(?:none|\d+)\z/, "the rank that is killed, or none (2)")
    flags.on("--at STEP", OptionParser::DecimalInteger, "the step at which it is (a third of the way)")
    flags.on("--wait SECONDS", OptionParser::DecimalInteger, "how long to wait at the end for a missing rank (5)")
  end
  files = parser.parse(arguments, into: options)
  abort parser.help unless files.one? && options[:epochs].positive? && options[:ranks].between?(1, 1024)
  options.merge(file: files.first)
end

# Starts this script once a rank, and again for each that is killed while the others train. Returns whether all that
# were not killed have finished.
def launch(ranks)
  shared = { "WORLD_SIZE" => ranks.to_s, "IGNIS_MASTER" => "@elastic-#{Random.urandom(8).unpack1("H*")}" }
  start = ->(own) { spawn(shared.merge(own), RbConfig.ruby, __FILE__, *ARGV) }
  running = Array.new(ranks) { |rank| start.call("RANK" => rank.to_s) }
  exits = []
  while running.any?
    pid, status = Process.wait2
    running.delete(pid)
    next exits << status if status.exited?

    running << start.call("IGNIS_JOIN" => "1") if running.any? && exits.empty?
  end
  exits.any? && exits.all?(&:success?)
end

begin
  $stdout.sync = true
  options = options_from(ARGV)
  data = Dataset.new(options[:file])
  exit launch(options[:ranks]) unless ENV.key?("WORLD_SIZE") || ENV.key?("IGNIS_JOIN")

  trainer = Trainer.new(data, options[:epochs], options[:wait])
  network = trainer.train do |step, steps|
    Process.kill("KILL", Process.pid) if options[:victim] == ENV.fetch("RANK") && step == options.fetch(:at, steps / 3)
  end
  puts "weights #{network.digest}"
  trainer.say(data.score { |inputs| network.predict(inputs) })
rescue NumberTable::Error, OptionParser::ParseError, ArgumentError, C::Error => e
  abort "elastic.rb: #{e.message}"
end
