# frozen_string_literal: true

# Measures the targets for calls on another String each time, and prints each beside its limit as a Markdown table.
#
#   ruby bench/calls.rb [--peers FILE] [--only PATTERN] [--rows FILE]
#
# A file of peers has their lines of JSON, as docs/performance.md describes them.

require_relative "support/judge"

# The targets for four processes on the host, beside the fastest MPI in each case.
class CallTargets < Judge
  TIMER = File.join(__dir__, "rotating.rb")
  SMALL = 1024

  def initialize(peers: File::NULL, **options)
    super(**options)
    @peers = times_in(peers, fields: %w[call bytes])
  end

  def run
    of(:collective).each { |row| against_peer(row) }
    judge("the larger sizes, geometric mean", "%.2f x the peer's speed", 1.5.., -> { [{}] }) { mean_speed }
    of(:rotation).each do |row|
      judge("200 tensors in turn, #{row[:where]}", "%.2f x one repeated", ..1.15, -> { [row] }) { _1[:ratio] }
    end
    judge("all_reduce_value of a Float", "%.2f us", ..3, -> { of(:value) }) { |row| row[:time_us] }
  end

  private

  def of(kind)
    @rows ||= rows_from(RbConfig.ruby, COMMAND, "run", "-n", "4", TIMER).each { |row| @log.puts JSON.generate(row) }
    @rows.select { |row| row[:kind] == kind.to_s }
  end

  def peer(row) = @peers[row.values_at(:call, :size)]

  def against_peer(row)
    if row[:size] == SMALL
      judge(row[:call], "the peer + %.2f us", ..1, -> { [row] }) { row[:time_us] - peer(row) }
    else
      judge(row[:call], "%.2f x the peer's speed", 1.., -> { [row] }) { peer(row) / row[:time_us] }
    end
  end

  def mean_speed
    speeds = of(:collective).reject { |row| row[:size] == SMALL }.map { |row| peer(row) / row[:time_us] }
    speeds.inject(:*)**(1.0 / speeds.size)
  end
end

CallTargets.main("peers")
