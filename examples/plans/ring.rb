# frozen_string_literal: true

# The ring all-reduce: each chunk is summed on its way once round, and then carried round once more.
#
#   RANKS=8 ignis-collective plan show examples/plans/ring.rb

require_relative "../../lib/ignis-collective"

# The example plans.
module Plans
  def self.ring(size)
    Ignis::Collective::Plan.define(:all_reduce, ranks: size, chunks: size, name: "ring") do |program|
      program.ranks.each do |me|
        left, right = [-1, 1].map { |step| me.channel((me.id + step) % size) }
        chunk = ->(rank, age) { rank.input[(me.id - age) % size] }

        (1...size).each do |hop|
          right.signal # My input, and later my partial sum, is ready.
          left.wait
          left.reduce(chunk[me, hop], chunk[left.peer, hop])
        end
        (-1...size - 2).each do |hop|
          right.put(chunk[right.peer, hop], chunk[me, hop])
          right.signal
          left.wait
        end
      end
    end
  end
end

Plans.ring(Integer(ENV.fetch("RANKS", 4)))
