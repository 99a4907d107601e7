# frozen_string_literal: true

require "optparse"
require_relative "plan_source"

module Ignis
  module Collective
    module CLI
      # <tt>plan check|show|run</tt>.
      class PlanCommand
        USAGE = <<~TEXT.freeze
          Usage: ignis-collective plan check|show|run FILE [options]

            check   prove the plan
            show    draw it as text, or with --svg [OUT.svg] as a timeline
            run     run it, checked and timed; takes bench's options too (see bench --help)

          FILE is JSON of ours or of MSCCL++'s, a Ruby file that ends in a plan, or a built-in plan:
          #{PlanSource::BUILT_IN.join(", ")}. For those, give --collective (all_reduce), --ranks (4) and --root (0).
        TEXT
        # An odd size among them, which does not divide into chunks.
        SWEEP = %w[-b 1000 -e 4M -f 16].freeze

        def self.run(arguments, out, err) = new(arguments, out, err).run

        def initialize(arguments, out, err)
          @action, *@arguments = arguments
          @out = out
          @err = err
          @options = {}
        end

        def run
          return @out.puts(USAGE) || 0 if [@action, *@arguments].intersect?(%w[-h --help])
          return bench if @action == "run"
          raise ArgumentError, "plan takes check, show or run\n\n#{USAGE}" unless %w[check show].include?(@action)

          @action == "check" ? check(plan) : show(plan)
          0
        end

        private

        def plan
          names = parser.parse(@arguments, into: @options)
          # In "show --svg FILE", the file is the plan.
          names = [@options[:svg]].tap { @options[:svg] = nil } if names.empty? && @options[:svg]
          raise ArgumentError, "plan #{@action} takes one FILE, got #{names}\n\n#{USAGE}" unless names.one?

          wanted = @options.slice(:collective, :ranks, :root)
          PlanSource.read(names.first, **wanted).tap { |plan| check_is(plan, wanted) }
        end

        def parser
          OptionParser.new do |parser|
            parser.on("--collective NAME")
            %w[ranks root].each { |name| parser.on("--#{name} N", Integer) }
            parser.on("--svg [FILE]") if @action == "show"
          end
        end

        def check_is(plan, wanted)
          what, value = wanted.find { |key, given| plan.public_send(key).to_s != given.to_s }
          raise ArgumentError, "--#{what} #{value} does not fit #{plan}" if what
        end

        def check(plan)
          @out.puts plan, "OK: the right result under every schedule, with no deadlock and no race, also between calls."
          return unless Bench::Options::REDUCING.include?(plan.collective.to_s)

          @out.puts "All ranks fold in the same order, so they end with the same bits." if plan.same_order?
          @out.puts "The ranks fold in different orders, so their floats may differ slightly." unless plan.same_order?
        end

        def show(plan)
          text = @options.key?(:svg) ? plan.to_svg : plan.to_text
          @options[:svg] ? File.write(@options[:svg], text) : @out.print(text)
        end

        def bench
          collective = take_collective
          name = take_file
          sweep = @arguments.grep(/\A(-[beif]|--(minb|maxb|step))/).empty? ? SWEEP : []
          collective ||= PlanSource.read(name).collective.to_s
          Bench.run([collective, "--algorithm", name, *sweep, *@arguments], @out, @err)
        end

        def take_collective
          @arguments = @arguments.flat_map { |word| word.start_with?("--collective=") ? word.split("=", 2) : word }
          @arguments.index("--collective")&.then { |index| @arguments.slice!(index, 2)[1] }
        end

        def take_file
          names = Bench::Flags.new(@arguments).names
          raise ArgumentError, "plan run takes one FILE, got #{names}\n\n#{USAGE}" unless names.one?

          @arguments.delete_at(@arguments.rindex(names.first))
        end
      end
    end
  end
end
