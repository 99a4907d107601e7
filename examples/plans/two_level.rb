# frozen_string_literal: true

# An all-reduce for groups of ranks, such as hosts, with slow links between them. Each rank sums some chunks within its
# group. The ranks with the same chunks then sum them across the groups, and each hands the result round its own.
#
#   RANKS=6 GROUP=3 ignis-collective plan run examples/plans/two_level.rb --processes 6 --hosts 2

require_relative "../../lib/ignis-collective"

# The example plans.
module Plans
  # Comes back once the links' peers have all got this far too.
  def self.meet(links) = links.each(&:signal).each(&:wait)

  # Has a rank sum a range of chunks with its peers', run the block, and write the range back to them.
  def self.share_out(rank, peers, range)
    links = (peers - [rank]).map { |peer| rank.channel(peer) }
    meet(links)
    links.each { |link| link.reduce(rank.input[range], link.peer.input[range]) }
    yield if block_given?
    links.each { |link| link.put(link.peer.input[range], rank.input[range]) }
    meet(links)
  end

  def self.two_level(size, group_size)
    Ignis::Collective::Plan.define(:all_reduce, ranks: size, chunks: size, name: "two levels") do |program|
      groups = program.ranks.each_slice(group_size).to_a
      program.ranks.each do |me|
        group, place = me.id.divmod(group_size)
        first = place * groups.size
        share_out(me, groups[group], first...(first + groups.size)) do
          share_out(me, groups.map { |ranks| ranks[place] }, first + group)
        end
      end
    end
  end
end

Plans.two_level(Integer(ENV.fetch("RANKS", 4)), Integer(ENV.fetch("GROUP", 2)))
