# frozen_string_literal: true

# An all-reduce for small tensors, in one hop: every rank sends its whole input to all the others as packets, and sums
# what arrives. There is no signal, and no rank touches another's tensor.
#
#   ignis-collective plan run examples/plans/all_pairs_packets.rb -b 1K -e 1K

require_relative "../../lib/ignis-collective"

# The example plans.
module Plans
  def self.all_pairs_packets(size)
    Ignis::Collective::Plan.define(:all_reduce, ranks: size, chunks: 1, name: "all pairs with packets") do |program|
      inboxes = program.ranks.map { |rank| rank.scratch(size) }
      program.ranks.each do |me|
        (program.ranks - [me]).each { |peer| me.channel(peer).put_packets(inboxes[peer.id][me.id], me.input) }
        # In rank order, so that all end with the same bits.
        first, *rest = program.ranks.map { |rank| rank == me ? me.input : inboxes[me.id][rank.id] }
        me.reduce(first, rest, into: me.input, packet: true)
      end
    end
  end
end

Plans.all_pairs_packets(Integer(ENV.fetch("RANKS", 4)))
