# frozen_string_literal: true

require_relative "plan/program"
require_relative "plan/listing"
require_relative "plan/picture"

module Ignis
  module Collective
    # An algorithm for one collective and number of ranks, proved right under every schedule. A call takes it as its
    # +algorithm:+, on any device and between any processes. docs/plans.md is the tutorial.
    #
    #   plan = Plan.define(:broadcast, ranks: 2) do |program|
    #     root, other = program.ranks
    #     landing = other.scratch(1)
    #     root.channel(other).put_packets(landing, root.input)
    #     other.unpack_packets(other.output, landing)
    #   end
    class Plan
      private_constant :Program, :Rank, :Chunk, :Channel, :Semaphore, :Listing, :Picture
      private_class_method :new

      class << self
        # Yields a program to add steps to, and proves them. +chunks+ are those of one rank's input: by default one, or
        # one a rank for +:all_reduce+, +:reduce_scatter+ and +:all_to_all+. Raises PlanError.
        def define(collective, ranks:, chunks: nil, root: 0, instances: 1, double_scratch: false, name: nil)
          program = Program.new(collective, { ranks:, chunks:, root:, instances: }, double_scratch)
          program.complain("Plan.define needs a block that adds the steps") unless block_given?
          yield program
          new(program.prove(name))
        end

        # The plan in a file of ours or of MSCCL++'s. Raises PlanError.
        def load(path)
          text = File.open(path, File::RDONLY | File::NONBLOCK, binmode: true, encoding: "bom|utf-8:utf-8") do |file|
            file.gets(nil, Native::Plan::MOST_BYTES + 1)
          end
          new(Native::Plan.read(text.to_s, Program.printable(File.path(path)), nil))
        rescue SystemCallError, IOError, EncodingError, ArgumentError, TypeError => e
          raise PlanError, "Cannot read a plan from #{path.inspect}: #{e.message.sub(/ @ .*/m, "")}"
        end

        # The same for the text of such a file.
        def parse(json)
          raise PlanError, "Expected a String of JSON, got #{json.class}" unless json.is_a?(String)

          new(Native::Plan.read(json, "JSON", nil))
        end

        # +:direct+, +:ring+, +:tree+ or +:double_binary_tree+ as a plan, with the ranks in order.
        def builtin(collective, algorithm, ranks:, root: 0)
          numbers = { ranks:, root: }.map { |what, value| Program.number(value, what) }
          new(Native::Plan.builtin(Program.printable(collective), algorithm, *numbers))
        end

        def _load(json) = parse(json)
      end

      # +chunks+ are those of one rank's input. +root+ is nil for a collective without one. +steps+ is their number.
      # Plans with the same steps have the same +digest+.
      attr_reader :name, :collective, :ranks, :chunks, :root, :instances, :steps, :digest

      def initialize(proved)
        TrapSafe.load_library("json")
        @proved = proved
        @name, @digest, header, @steps, @same_order = proved.facts
        header = JSON.parse(header)
        @collective = header["collective"].to_sym
        @ranks, @chunks, @instances = header.values_at("ranks", "chunks", "instances")
        @root = (header["root"] if %i[broadcast reduce].include?(collective))
        freeze
      end

      # Whether all ranks fold in the same order, and so end with the same bits.
      def same_order? = @same_order

      def ==(other) = other.is_a?(Plan) && digest == other.digest
      alias eql? ==
      def hash = digest.hash

      def to_json(*) = @proved.to_json
      def _dump(_depth) = to_json

      # Writes the plan in our own format, and returns it.
      def save(path)
        File.write(path, to_json)
        self
      rescue SystemCallError, ArgumentError, TypeError => e
        raise PlanError, "Cannot write the plan to #{path.inspect}: #{e.message.sub(/ @ .*/m, "")}"
      end

      # Every step, in a column a rank and in the order of time.
      def to_text = Listing.new(self, timeline).to_s

      # A timeline with a lane a rank and an arrow for each transfer.
      def to_svg = Picture.new(self, timeline).to_s

      def to_s
        counts = { rank: ranks, chunk: chunks, step: steps }.map do |noun, count|
          "#{count} #{noun}#{"s" if count != 1}"
        end
        "#{name || "plan"}: #{collective}#{" with root #{root}" if root}, #{counts.join(", ")}"
      end

      def inspect = "#<#{self.class} #{self}>"

      private

      def timeline = JSON.parse(@proved.timeline, symbolize_names: true)
    end
  end
end
