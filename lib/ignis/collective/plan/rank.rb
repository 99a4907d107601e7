# frozen_string_literal: true

module Ignis
  module Collective
    class Plan
      # One rank of a program, and the steps that stay within it. A step's destination comes first. It runs in thread
      # block +tb:+, or is shared out over those of +tb_group:+.
      class Rank
        # +input+ and +output+ are the same memory in an all-reduce, a broadcast and a reduce.
        attr_reader :id, :input, :output, :scratch_chunks, :semaphores

        def initialize(program, id, input_chunks, output_chunks)
          @program = program
          @id = id
          @input = Chunk.new(self, :input, 0, input_chunks)
          @output = Chunk.new(self, :output, 0, output_chunks)
          @scratch_chunks = 0
          @semaphores = []
          @barriers = {}
          @channels = []
        end

        # A new buffer of that many chunks.
        def scratch(chunks)
          @program.complain("Scratch of 0 chunks is out of range") if Program.number(chunks, "The scratch size").zero?
          @scratch_chunks = Program.number(@scratch_chunks + chunks, "The scratch size")
          Chunk.new(self, :scratch, @scratch_chunks - chunks, chunks)
        end

        # A new channel to a rank, which may be this one.
        def channel(peer) = Channel.new(@program, self, @program.rank(peer)).tap { |channel| @channels << channel }

        # A new count for this rank's thread blocks.
        def semaphore(initial = 0)
          @semaphores << Program.number(initial, "The initial count")
          Semaphore.new(@program, self, @semaphores.size - 1)
        end

        def copy(target, source, **blocks) = @program.move(self, { from: own(source), to: own(target) }, **only(blocks))

        def copy_packets(target, source, **blocks)
          @program.move(self, { from: own(source), packets: own(target) }, **only(blocks))
        end

        # Waits for the packets.
        def unpack_packets(target, source, **blocks)
          @program.move(self, { from: own(source), to: own(target) }, unpacks: true, **only(blocks))
        end

        # Folds +chunk+ and then the +others+, in order. With +packet+, it waits for those that hold packets.
        def reduce(chunk, others, into: chunk, packet: false, **blocks)
          lists = { from: own(chunk) + own(*listed(others)), to: own(into) }
          @program.move(self, lists, unpacks: packet ? true : false, **only(blocks))
        end

        # None of these thread blocks goes on until all have arrived.
        def barrier(thread_blocks)
          members = @program.thread_blocks(thread_blocks).sort
          step = { op: :barrier, barrier: @barriers[members] ||= @barriers.size }
          members.each { |block| @program.add(self, block, step) }
          nil
        end

        def to_s = "rank #{id}"
        def inspect = "#<#{self}>"

        # The methods from here on serve the other classes of the DSL.

        def own(*chunks)
          chunks.each do |chunk|
            next if chunk.is_a?(Chunk) && chunk.rank.equal?(self)

            @program.complain("Expected a chunk of #{self}, got #{chunk.inspect}. A step's destination comes first, " \
                              "and only a channel reaches another rank.")
          end
        end

        def listed(chunks) = chunks.is_a?(Array) ? chunks : [chunks]

        def only(blocks)
          unknown = blocks.keys - %i[tb tb_group]
          unknown.empty? ? blocks : @program.complain("Unknown keyword #{unknown.first}:. Use tb: or tb_group:.")
        end

        # The nth channel that signals a peer pairs with the nth on which that peer waits for this rank.
        def number_channels
          @channels.flat_map(&:ends).group_by { |step| step.values_at(:op, :peer) }.each_value do |steps|
            steps.each_with_index { |step, number| step[:channel] = number }
          end
        end
      end
    end
  end
end
