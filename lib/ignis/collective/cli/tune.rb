# frozen_string_literal: true

require_relative "bench"
require_relative "multicast"
require_relative "tune/store"

module Ignis
  module Collective
    module CLI
      # Times the built-in algorithms, and saves the winners for +IGNIS_TUNING+.
      class Tune
        COLLECTIVES = %w[all_reduce broadcast reduce all_gather reduce_scatter].freeze
        DEFAULTS = %w[-b 1K -e 16M -f 4 -n 5 -w 2 --tensors 1].freeze
        # A later candidate must be this much faster, since less could be noise.
        MARGIN = 0.95
        WIDTHS = [14, 10, 10, 10, 10, 19, 19, 19].freeze
        PASSED_ON = %w[-b --minbytes -e --maxbytes -f --stepfactor -n --iters -w --warmup_iters -T --timeout -g --ngpus
                       --ranks --processes --hosts --device].freeze
        USAGE = <<~TEXT.freeze
          Usage: ignis-collective tune [COLLECTIVE...] [options]

          Times each algorithm for #{COLLECTIVES.join(", ")}, or for those named.

            -o, --output FILE    where the winners go (IGNIS_TUNING, or else ignis-tuning.json)
            --ranks, --processes, --hosts, --device, -g, -b, -e, -f, -n, -w, -T
                                 as for bench (#{DEFAULTS.join(" ")})
        TEXT

        def self.run(arguments, out, err) = new(arguments).run(out, err)

        def initialize(arguments)
          @arguments = arguments
          @flags = []
          @path = ENV.fetch("IGNIS_TUNING", "").then { |path| path.empty? ? "ignis-tuning.json" : path }
          names = parser.parse(arguments - [Ranks::MARK])
          unknown = names - COLLECTIVES
          raise ArgumentError, "tune takes #{COLLECTIVES.join(", ")}; got #{unknown.first.inspect}" if unknown.any?

          @options = (names.empty? ? COLLECTIVES : names.uniq).map { Bench::Options.new([_1, *DEFAULTS, *@flags]) }
        end

        def run(out, err)
          return out.puts(USAGE) || 0 if @wants_help

          store = Store.new(@path)
          # The file may not be there yet, and the timings must not depend on it.
          before = ENV.delete("IGNIS_TUNING")
          Ranks.start(["tune", *@arguments, "--output", @path], @options.first, out, err) do |comm, own|
            tune(comm, store, own)
          end
        ensure
          ENV["IGNIS_TUNING"] = before if before
        end

        private

        def parser
          OptionParser.new do |parser|
            PASSED_ON.each { |flag| parser.on("#{flag} VALUE") { |value| @flags.push(flag, value) } }
            parser.on("-o", "--output FILE", "--out FILE") { |path| @path = path }
            parser.on("-h", "--help") { @wants_help = true }
          end
        end

        def tune(comm, store, out)
          arrangement, has_choice = comm.__send__(:arrangement)
          @candidates = candidates(comm, out)
          out.puts "# times in us for #{arrangement}", row(["collective", "input (B)", *@candidates, "winner"])
          entries = @options.map do |options|
            winners = options.cases(comm.size).map { |job| race(comm, job, options, out) }
            { "arrangement" => JSON.parse(arrangement), "collective" => options.collective, "winners" => winners }
          end
          store.save(entries) if comm.rank.zero?
          out.puts "# Saved. Set IGNIS_TUNING=#{File.expand_path(@path)} to use it."
          out.puts "# These ranks fold in rank order, so :auto stays :direct for them." unless has_choice
          0
        end

        def candidates(comm, out)
          reason = Multicast.obstacle(comm)
          out.puts "# :multicast is left out, because #{reason}." if reason && comm.gpu_ids.any?
          ALGORITHMS - [:auto, *(:multicast if reason)]
        end

        def race(comm, job, options, out)
          rows = @candidates.to_h { |algorithm| [algorithm, Bench::Measurement.new(comm, job, options, algorithm).row] }
          rows.each { |name, row| raise Error, "#{job.collective} by :#{name} was wrong" unless row[:wrong].zero? }
          times = rows.transform_values { |row| row[:time_us] }
          winner = @candidates.inject { |best, other| times[other] < MARGIN * times[best] ? other : best }
          bytes = rows[winner][:size] / (job.collective == :all_gather ? comm.size : 1)
          out.puts row([job.collective, bytes, *times.values, winner])
          { "bytes" => bytes, "algorithm" => winner, "us" => times }
        end

        def row(cells) = cells.zip(WIDTHS).map { |cell, width| cell.to_s.rjust(width) }.join(" ")
      end
    end
  end
end
