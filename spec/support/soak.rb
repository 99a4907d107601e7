# frozen_string_literal: true

require_relative "crew"
require_relative "namespaces"
require_relative "soak/faults"

# Runs random calls in several processes, and has one fault after another befall them at random moments. Each time they must
# raise what the manual says, or nothing, and then go on with right results.
class Soak
  include Faults

  # How often each kind is drawn. A long cut takes seconds.
  FAULTS = { kill: 6, join: 6, failed_join: 2, pause: 4, interrupt: 4, short_cut: 2, long_cut: 1 }.freeze
  CUTS = %i[short_cut long_cut].freeze
  LIMIT = 1.0
  LINK_TIMEOUT = 2
  HOSTS = 3
  FAULTS_A_CREW = 25

  # The faults so far by kind, and the seconds from each kill until the last survivor had raised.
  attr_reader :counts, :delays

  # Links are cut only where there can be network namespaces.
  def initialize(seed:, env: {}, kinds: FAULTS.keys)
    @random = Random.new(seed)
    @env = env
    @kinds = FAULTS.slice(*kinds).flat_map { |kind, weight| [kind] * weight }
    @counts = Hash.new(0)
    @delays = []
  end

  def run(faults)
    run_crew([faults - counts.values.sum, FAULTS_A_CREW].min) while counts.values.sum < faults
    self
  end

  private

  def run_crew(faults)
    start_crew
    faults.times do
      kind = @kinds.select { possible?(_1) }.sample(random: @random) or break
      __send__(kind)
      check_results
      counts[kind] += 1
    rescue RuntimeError => e
      raise "#{kind} with the processes #{@living} on the hosts #{@hosts}: #{e.message}"
    end
  ensure
    [@crew, @network].each { _1&.close }
  end

  # Two in three have several hosts, if they can.
  def start_crew
    @network = (Namespaces.new(HOSTS) if @kinds.intersect?(CUTS) && @random.rand(3).positive? && Namespaces.available?)
    @each = @random.rand(1..2)
    @hosts = Array.new(@random.rand(3..5)) { @network ? @random.rand(HOSTS) : 0 }
    env = { "IGNIS_LINK_TIMEOUT" => LINK_TIMEOUT.to_s, **@env }
    env.update("MASTER_ADDR" => @network.address(@hosts.first), "IGNIS_TOKEN" => "secret", "UCX_TLS" => "^ib") if @network
    @crew = Crew.new(@hosts.size, env:, prefixes: @hosts.map { @network&.prefix(_1) })
    @living = @crew.everyone
    @crew.run("@comm = open_communicator(#{@each}); nil")
  end

  def possible?(kind)
    return !@network.nil? && @hosts.values_at(*@living).uniq.size > 1 if CUTS.include?(kind)

    %i[join failed_join].include?(kind) ? @living.size < 6 : @living.size > 1
  end

  def trials(count) = "(#{@random.rand(1 << 40)}..).take(#{count}).each { Trial.new(comm, _1, largest: 400_000).run }"
  def anyone = @living.sample(random: @random)
  def sleep_a_little(most = 0.08) = sleep(@random.rand(most))
  def ranks_of(processes) = processes.flat_map { |one| Array.new(@each) { (@living.index(one) * @each) + _1 } }

  def check_results
    order = @crew.run("#{trials(4) unless @living.one?}; comm.rank", on: @living)
    raise "the processes were numbered as #{order}" unless order == @living.each_index.to_a
  end

  # Returns when the last of them raised.
  def expect_loss(lost)
    outcomes = @crew.outcomes(of: @living - lost)
    stray = outcomes.find { !_1.is_a?(Crew::Raised) || _1.name != "PeerLostError" || _1.ranks.empty? || (_1.ranks - ranks_of(lost)).any? }
    raise "after the loss of the ranks #{ranks_of(lost)}, a process ended with #{stray}" if stray

    outcomes.map(&:time).max
  end

  def expect_no_error(processes)
    error = @crew.outcomes(of: processes).compact.first
    raise "a process raised #{error}" if error
  end

  def shrink_without(lost) = @crew.run("@comm = comm.shrink; nil", on: @living -= lost)
end
