# frozen_string_literal: true

require "optparse"
require_relative "sizes"

module Ignis
  module Collective
    module CLI
      module Bench
        # Reads the command line: nccl-tests' flags, and a few of ours.
        class Flags
          # Each flag's key, default, kind of value, and lines for OptionParser.
          FLAGS = [
            [:min, nil, :bytes, "-b", "--minbytes SIZE", "smallest size, such as 8, 1K or 256M (32M)"],
            [:max, nil, :bytes, "-e", "--maxbytes SIZE", "largest size (32M)"],
            [:step, 1 << 20, :bytes, "-i", "--stepbytes SIZE", "added from one size to the next (1M)"],
            [:factor, 1, 1, "-f", "--stepfactor N", "multiplied instead"],
            [:gpus, nil, 1, "-g", "--ngpus N", "one rank on each of the first N GPUs"],
            [:threads, 1, 1, "-t", "--nthreads N", "multiplies -g; one thread drives all ranks"],
            [:iterations, 20, 1, "-n", "--iters N", "calls in each of the timed batches (20)"],
            [:aggregated, 1, 1, "-m", "--agg_iters N", "multiplies -n"],
            [:warmup, 5, 0, "-w", "--warmup_iters N", "calls before timing (5)"],
            [:cycles, 1, 1, "-N", "--run_cycles N", "times to run the whole sweep (1)"],
            [:check, 1, 0, "-c", "--check N", "0 leaves the results unchecked (1)"],
            [:blocking, 1, 0, "-z", "--blocking N", "0 queues a batch on a stream and waits once (1)"],
            [:timeout, 300, 1, "-T", "--timeout SECONDS", "for each call (300)"],
            [:average, 1, 0, "-a", "--average N", "no effect: the times are the first process's"],
            [:parallel_init, 0, 0, "-p", "--parallel_init N", "no effect"],
            [:graphs, "0", :text, "-G", "--cudagraph N", "only 0: calls are not captured"],
            [:op, "sum", :text, "-o", "--op OP", "sum, prod, min, max, avg or all (sum)"],
            [:dtype, "float32", :text, "-d", "--datatype DTYPE", "a dtype, nccl-tests' name for one, or all (float32)"],
            [:root, "0", :text, "-r", "--root RANK", "a rank or all (0)"],
            [:ranks, nil, 1, "--ranks N", "ranks, shared out over the devices (4, or one a GPU)"],
            [:processes, 1, 1, "--processes N", "processes to share the ranks out over; one rank each by default (1)"],
            [:hosts, nil, 1, "--hosts N", "hosts that the processes stand in for, joined by UCX"],
            [:foreign, false, :switch, "--foreign", "other libraries' tensors: Strings, or plain GPU memory"],
            [:compute, false, :switch, "--compute", "each process runs a small kernel of its own before each call"],
            [:device, nil, :text, "--device DEVICES", "cpu, gpu, or GPU ids such as 0,0,1,1 (gpu if there is one)"],
            [:algorithm, "auto", :text, "--algorithm NAME", "#{ALGORITHMS.join(", ")}, or a plan's file (auto)"],
            [:sizes, nil, :text, "--sizes FILE", "for all_reduce_many: a line a tensor, ending in its element count"],
            [:offset, 0, :bytes, "--offset BYTES", "start each tensor this far off its aligned address (0)"],
            [:json, false, :switch, "--json", "print one JSON object a line"],
            [:svg, nil, :optional, "--svg [FILE]", "plot time and bandwidth; without a FILE, in place of the table"]
          ].freeze

          # +names+ are the arguments that are neither flags nor their values.
          attr_reader :values, :names, :help

          def initialize(arguments)
            @values = FLAGS.to_h { |key, default| [key, default] }
            @names = parser.parse(arguments)
            # In "--svg all_reduce", that is no file to write.
            @names = [@values[:svg]].tap { @values[:svg] = "-" } if names.empty? && @values[:svg]
          end

          private

          def parser
            OptionParser.new("Usage: ignis-collective bench #{Options::COLLECTIVES.join("|")} [options]") do |parser|
              FLAGS.each do |key, _, kind, *lines|
                flag = lines.grep(/\A--/).first.split.first
                parser.on(*lines) { |text| @values[key] = convert(text, kind, flag) }
              end
              parser.on("-h", "--help") { @help = parser.help }
            end
          end

          def convert(text, kind, flag)
            return text if %i[text switch].include?(kind)
            return text || "-" if kind == :optional
            return Sizes.parse(text) if kind == :bytes
            return text.to_i if text.match?(/\A\d+\z/) && text.to_i >= kind

            raise ArgumentError, "#{flag} takes a whole number of at least #{kind}, got #{text.inspect}"
          end
        end
      end
    end
  end
end
