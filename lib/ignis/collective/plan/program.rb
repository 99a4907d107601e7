# frozen_string_literal: true

require_relative "chunk"
require_relative "channel"
require_relative "semaphore"
require_relative "rank"

module Ignis
  module Collective
    class Plan
      # What Plan.define yields. It notes each step with the line that made it.
      class Program
        OURS = [__dir__, "#{__dir__}.rb"].freeze
        SPLIT = %w[reduce_scatter all_to_all].freeze
        DATA_SYNCS = %i[none before after both].freeze

        class << self
          def number(value, what)
            return value if value.is_a?(Integer) && value >= 0 && value.bit_length <= 32

            raise PlanError, "#{line}: #{what} is out of range: expected 0 to 2**32 - 1, got #{value.inspect}"
          end

          def printable(text) = text.to_s.dup.force_encoding(Encoding::UTF_8).scrub

          # The user's own.
          def line
            depth = 2
            depth += 1 while (frame = caller_locations(depth, 1)&.first)&.path&.start_with?(*OURS)
            "#{frame&.path}:#{frame&.lineno}"
          end
        end

        attr_reader :ranks

        def initialize(collective, numbers, double_scratch)
          TrapSafe.load_library("json")
          @origin = Program.line
          @header = header(Program.printable(collective), numbers, double_scratch)
          @blocks = Hash.new { |blocks, place| blocks[place] = [] }
          @lines = Hash.new { |lines, line| lines[line] = lines.size }
          @ranks = Array.new(@header[:ranks]) { |id| Rank.new(self, id, chunks, output_chunks) }.freeze
        end

        # Those of one rank's input.
        def chunks = @header[:chunks]

        # The rank that a broadcast starts from, or that a reduce ends at.
        def root = ranks[@header[:root]]

        def rank(id)
          return id if id.is_a?(Rank) && id.equal?(ranks[id.id])
          return ranks[id] if id.is_a?(Integer) && id.between?(0, ranks.size - 1)

          complain("Rank #{id.inspect} is out of range: this plan has ranks 0 to #{ranks.size - 1}")
        end

        # The block's steps repeat for each +unit+ bytes of the chunks, so that thread blocks overlap.
        def pipeline(unit: 1 << 20)
          complain("A pipeline needs a block, and cannot be inside another") if @loop || !block_given?
          begin
            @loop = [{ op: :loop, unit: Program.number(unit, "unit:") }, {}.compare_by_identity]
            yield
          ensure
            @loop&.last&.each_key { |steps| steps << [{ op: :end }, steps.last.last] }
            @loop = nil
          end
          nil
        end

        def inspect = "#<plan program for #{@header[:collective]} on #{ranks.size} ranks>"

        # The methods from here on serve the other classes of the DSL.

        def complain(message) = raise(PlanError, "#{Program.line}: #{message}")

        def add(rank, block, step, data_sync: :both)
          complain("This plan is finished. Steps belong in the block of Plan.define.") if frozen?
          complain("data_sync: is one of #{DATA_SYNCS}, got #{data_sync.inspect}") unless DATA_SYNCS.include?(data_sync)
          steps = @blocks[[rank.id, Program.number(block, "tb:")]]
          line = @lines[Program.line]
          @loop.last[steps] ||= steps << [@loop.first, line] if @loop
          steps << [step, line]
          nil
        end

        # +lists+ has the Chunks of +:from+, and of +:to+ or +:packets+.
        def move(rank, lists, unpacks: false, tb: nil, tb_group: nil)
          sizes = lists.values.flatten(1).map(&:size)
          complain("The chunks of a step must be equally long, but are #{sizes.join(", ")}") unless sizes.uniq.one?
          step = { op: :move, **lists.transform_values { |list| list.map(&:operand) }, unpacks:, count: sizes.first }
          return add(rank, tb || 0, step) if tb_group.nil?

          complain("Give either tb: or tb_group:") if tb
          group = thread_blocks(tb_group)
          group.each_with_index { |block, index| add(rank, block, { **step, share: [index, group.size] }) }
          nil
        end

        def thread_blocks(list)
          list = list.first(4097) if list.is_a?(Range) && list.begin.is_a?(Integer)
          return list.each { Program.number(_1, "tb:") } if list.is_a?(Array) && !list.empty? && list.uniq == list

          complain("Expected an Array of different thread blocks, got #{list.inspect}")
        end

        def prove(name)
          freeze
          ranks.each(&:number_channels)
          name &&= Program.printable(name)
          header = { **@header, scratch: ranks.map(&:scratch_chunks), semaphores: ranks.map(&:semaphores) }
          blocks = @blocks.map { |(rank, tb), steps| { rank:, tb:, steps: steps.map(&:first) } }
          file = { format: "ignis-collective-plan", version: 1, name:, header:, blocks: }
          Native::Plan.read(JSON.generate(file), Program.printable(@origin), lines)
        end

        private

        def lines = [@lines.keys.map { Program.printable(_1) }, @blocks.values.flatten(1).map(&:last)]

        def header(collective, numbers, double_scratch)
          chunks = numbers[:chunks] || (["all_reduce", *SPLIT].include?(collective) ? numbers[:ranks] : 1)
          numbers = { **numbers, chunks: }.to_h { |what, value| [what, Program.number(value, "#{what}:")] }
          each = Array.new([numbers[:ranks], Native::Plan::MOST_RANKS].min)
          checked({ collective:, **numbers, in_place: !["all_gather", *SPLIT].include?(collective),
                    overwrites_input: false, double_scratch: double_scratch ? true : false,
                    scratch: each.map { 0 }, semaphores: each.map { [] } })
        end

        def checked(header)
          header.tap { Native::Plan.check_header(JSON.generate(header)) }
        rescue PlanError => e
          raise PlanError, "#{@origin}: #{e.message}", cause: nil
        end

        def output_chunks
          { "all_gather" => chunks * @header[:ranks], "reduce_scatter" => chunks / @header[:ranks] }
            .fetch(@header[:collective], chunks)
        end
      end
    end
  end
end
