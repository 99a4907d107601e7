# frozen_string_literal: true

require_relative "crew"

# Runs random calls in several processes, and kills one after another at random moments. Each time, the others
# must name it within a second, shrink, and go on with right results.
class Soak
  LIMIT = 1.0

  # The seconds from each kill until the last survivor had raised.
  attr_reader :delays

  def initialize(seed:, env: {})
    @random = Random.new(seed)
    @env = env
    @delays = []
  end

  def run(kills)
    run_crew(kills) while delays.size < kills
    self
  end

  private

  def run_crew(kills)
    crew = Crew.new(@random.rand(3..5), env: @env)
    @each = @random.rand(1..2)
    crew.run("@comm = open_communicator(#{@each}); nil")
    living = crew.everyone
    living = kill_one(crew, living) while living.size > 1 && delays.size < kills
  ensure
    crew&.close
  end

  def trials(count) = "(#{@random.rand(1 << 40)}..).take(#{count}).each { Trial.new(comm, _1, largest: 400_000).run }; comm.rank"

  def kill_one(crew, living)
    crew.start(trials(100_000), on: living)
    sleep @random.rand(0.08)
    victim = living.sample(random: @random)
    killed_at = crew.signal("KILL", victim)
    survivors = living - [victim]
    check(crew.outcomes(of: survivors), living.index(victim), killed_at)
    order = crew.run("@comm = comm.shrink; #{survivors.one? ? "comm.rank" : trials(4)}", on: survivors)
    raise "the survivors were renumbered as #{order}" unless order == survivors.each_index.to_a

    survivors
  end

  def check(outcomes, victim, killed_at)
    lost = Array.new(@each) { (victim * @each) + _1 }
    stray = outcomes.find { !_1.is_a?(Crew::Raised) || _1.name != "PeerLostError" || _1.ranks != lost }
    raise "after ranks #{lost} were killed, a survivor ended with #{stray}" if stray

    delays << (outcomes.map(&:time).max - killed_at)
    raise "a survivor took #{delays.last} s to raise" if delays.last > LIMIT
  end
end
