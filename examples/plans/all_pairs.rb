# frozen_string_literal: true

# An all-reduce for large tensors: each rank fetches one chunk from all the others, sums it, and writes it back to all.
# The gets, the reduce and the puts fuse into one pass, so the scratch is never touched.
#
#   ignis-collective plan run examples/plans/all_pairs.rb

require_relative "../../lib/ignis-collective"

# The example plans.
module Plans
  def self.all_pairs(size)
    Ignis::Collective::Plan.define(:all_reduce, ranks: size, chunks: size, name: "all pairs") do |program|
      program.ranks.each do |me|
        links = (program.ranks - [me]).map { |peer| me.channel(peer) }
        mine = me.input[me.id]

        links.each(&:signal).each(&:wait) # Every input is ready.
        shares = links.map { |link| me.scratch(1).tap { |share| link.get(share, link.peer.input[me.id]) } }
        me.reduce(mine, shares)
        links.each { |link| link.put(link.peer.input[me.id], mine) }
        links.each(&:signal).each(&:wait) # No one touches my input any more.
      end
    end
  end
end

Plans.all_pairs(Integer(ENV.fetch("RANKS", 4)))
