# frozen_string_literal: true

module Ignis
  module Collective
    class Plan
      # A rank's way to one peer. The rank takes every step. A step's destination comes first.
      class Channel
        attr_reader :rank, :peer

        def initialize(program, rank, peer)
          @program = program
          @rank = rank
          @peer = peer
          @ends = {}
        end

        # Lets one of the peer's waits pass, after all that this thread block has done.
        def signal(tb: 0, data_sync: :both) = @program.add(rank, tb, end_for(:signal), data_sync:)

        def wait(tb: 0, data_sync: :both) = @program.add(rank, tb, end_for(:wait), data_sync:)

        def put(target, source, **blocks) = move({ from: rank.own(source), to: peer.own(target) }, false, blocks)
        def get(target, source, **blocks) = move({ from: peer.own(source), to: rank.own(target) }, false, blocks)

        # Folds the rank's +chunk+ and then the peer's +others+, in order.
        def reduce(chunk, others, into: chunk, **blocks)
          move({ from: rank.own(chunk) + peer.own(*rank.listed(others)), to: rank.own(into) }, false, blocks)
        end

        # Writes packets to the peer's scratch.
        def put_packets(target, source, **blocks)
          move({ from: rank.own(source), packets: peer.own(target) }, false, blocks)
        end

        # Waits for packets, and passes them on.
        def read_put_packets(target, source, **blocks)
          move({ from: rank.own(source), packets: peer.own(target) }, true, blocks)
        end

        def inspect = "#<channel from #{rank} to #{peer}>"

        # Its signal and its wait, if it has used them. Their numbers are filled in at the end.
        def ends = @ends.values

        private

        def end_for(op) = @ends[op] ||= { op:, peer: peer.id, channel: 0 }
        def move(lists, unpacks, blocks) = @program.move(rank, lists, unpacks:, **rank.only(blocks))
      end
    end
  end
end
