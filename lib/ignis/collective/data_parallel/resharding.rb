# frozen_string_literal: true

module Ignis
  module Collective
    class DataParallel
      # Cuts a ShardedOptimizer's state for the ranks that there are now. Each rank receives its new share from those
      # whose old ones overlap it. The old shares are only read, so a failure loses nothing.
      class Resharding
        SUBJECT = "hand_over"

        def initialize(replicas, shares, root)
          @replicas = replicas
          @shares = shares
          @root = root
        end

        # Looks for a whole set of shares that is of the root's step, and raises in every process if there is none.
        def find_sources
          reports = @replicas.gather_values(SUBJECT) { [[@shares.steps, @shares.places]] }
          @steps = reports[@root].first
          held = reports.map { |steps, places| steps == @steps ? places : [] }
          size = whole_size(held.flatten(1))
          @replicas.guarded { raise CommunicatorError, Shares::LOST } unless size

          holders = Array.new(size) { |index| held.index { |places| places.include?([index, size]) } }
          @is_needed = holders != Array.new(communicator.size, &:itself)
          @source = holders.index(communicator.rank)&.then { |index| [index, size] }
        end

        def run
          return @shares.select(@source) unless @is_needed

          old, outline, old_ranges = open_old_share
          new, new_ranges = make_new_share(outline)
          transfer(overlaps(old, new_ranges), overlaps(new, old_ranges))
          @shares.hold(@steps)
        end

        private

        def communicator = @replicas.communicator

        # Of two whole sets, one that is for the present ranks needs no transfer.
        def whole_size(places)
          sizes = places.uniq.map(&:last).tally.select { |size, count| size == count }.keys
          sizes.include?(communicator.size) ? communicator.size : sizes.max
        end

        # Returns this rank's Pieces, the outline of the whole state, and every rank's ranges.
        def open_old_share
          old = {}
          all = @replicas.gather_values(SUBJECT) do
            @shares.select(@source) if @source
            @shares.keep_only(@source)
            state = @shares.state
            old = state.tensors if @source
            [[@source ? state.outline : state.outline.merge("state" => {}), ranges_of(old)]]
          end
          outlines, ranges = all.transpose
          [old, outlines[@root].merge(OptimizerState.union(outlines)), ranges]
        end

        # Returns the Pieces that this rank is to fill, and every rank's ranges.
        def make_new_share(outline)
          new = {}
          ranges = @replicas.gather_values(SUBJECT) do
            unless @source == @shares.present_place
              @shares.select(@shares.present_place)
              new = @shares.state.tap { |state| state.adopt(outline) }.tensors
            end
            [ranges_of(new)]
          end
          [new, ranges]
        end

        def ranges_of(pieces) = pieces.transform_values { |piece| [piece.start, piece.start + piece.tensor.numel] }

        # For each rank, views of the elements of +pieces+ that lie in its +ranges+, in an order that both ends share.
        def overlaps(pieces, ranges)
          ranges.map do |theirs|
            (theirs.keys & pieces.keys).sort.filter_map do |name|
              tensor, start = pieces[name].to_a
              first = [start, theirs[name].first].max
              count = [start + tensor.numel, theirs[name].last].min - first
              tensor.detach.narrow(0, first - start, count) if count.positive?
            end
          end
        end

        # The views would keep the old share's memory until Ruby's GC happens to run, so they are emptied.
        def transfer(outgoing, incoming)
          own = communicator.rank
          incoming[own].zip(outgoing[own]) { |target, source| target.copy!(source) }
          communicator.group do
            (outgoing.each_index.to_a - [own]).each do |peer|
              incoming[peer].each { |view| communicator.recv(view, src_rank: peer) }
              outgoing[peer].each { |view| communicator.send(view, dest_rank: peer) }
            end
          end
          outgoing.flatten(1).each(&:set!)
          # A rank that went on to shrink would drop the messages that others have yet to receive.
          communicator.barrier
        end
      end
      private_constant :Resharding
    end
  end
end
