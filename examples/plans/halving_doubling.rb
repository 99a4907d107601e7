# frozen_string_literal: true

# An all-reduce in 2 log2(ranks) hops, for a power of two. Partners sum half of what they have each, until every rank
# has one finished chunk. Then they swap what is finished, twice as much each time.
#
#   RANKS=8 ignis-collective plan check examples/plans/halving_doubling.rb

require_relative "../../lib/ignis-collective"

# The example plans.
module Plans
  # For each distance, the channel to the partner and the chunks that stay with this rank.
  def self.halves(rank, size)
    Array.new(size.bit_length - 1) { |round| size >> (round + 1) }.map do |distance|
      first = rank.id / distance * distance
      [rank.channel(rank.id ^ distance), first...(first + distance)]
    end
  end

  def self.halving_doubling(size)
    Ignis::Collective::Plan.define(:all_reduce, ranks: size, chunks: size, name: "halving and doubling") do |program|
      program.ranks.each do |me|
        rounds = halves(me, size)
        rounds.each do |link, mine|
          link.signal
          link.wait
          link.reduce(me.input[mine], link.peer.input[mine])
        end
        rounds.reverse_each do |link, mine|
          link.put(link.peer.input[mine], me.input[mine])
          link.signal
          link.wait
        end
      end
    end
  end
end

Plans.halving_doubling(Integer(ENV.fetch("RANKS", 4)))
