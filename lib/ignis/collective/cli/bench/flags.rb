# frozen_string_literal: true

require "optparse"
require_relative "../whole_number"
require_relative "sizes"

module Ignis
  module Collective
    module CLI
      module Bench
        # Reads the command line: nccl-tests' flags, and a few of ours.
        class Flags
          # Each flag's key, default, kind of value, and lines for OptionParser. A number's kind is its least value,
          # or its range.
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
            [:cycles, 1, 0, "-N", "--run_cycles N", "times to run the whole sweep, or 0 for ever (1)"],
            [:check, 1, 0, "-c", "--check N", "calls whose results are checked (1)"],
            [:blocking, 2, 0..3, "-z", "--blocking N", "waits 0: for a batch; 1: for each call, then a barrier;",
             "2: for each call; 3: for -m calls, then an untimed barrier (2)"],
            [:timeout, 300, 0, "-T", "--timeout SECONDS", "for each call, or 0 for none (300)"],
            [:average, 0, 0..3, "-a", "--average N", "the time of 0: the first process; 1: the mean; 2: min; 3: max"],
            [:graphs, 0, 0, "-G", "--cudagraph N", "captures a batch as a graph, and replays it N times (0)"],
            [:cpu_time, 0, 0..1, "-C", "--report_cputime N", "1 leaves out the wait for the stream (0)"],
            [:register, nil, 0..2, "-R", "--local_register N", "0 is --foreign; 1 and 2 use Buffers (1)"],
            [:unalign, 0, 0, "-u", "--unalign N", "start each tensor this many elements off its aligned address (0)"],
            [:each_call, 0, 0..1, "-I", "--per_iter_timing N", "1 adds the spread of single calls' times (0)"],
            [:skipped, 0, 0, "-K", "--per_iter_skip N", "leaves the first N calls out of that (0)"],
            [:memory, 0, 0..1, "-M", "--memory N", "1 adds the bytes that the pool has reserved (0)"],
            [:timestamps, 0, 0..1, "-S", "--report_timestamps N", "1 adds the time of day (0)"],
            [:output, nil, :text, "-J", "--output_file FILE", "also writes the rows to a .json file"],
            [:parallel_init, 0, 0..1, "-p", "--parallel_init N", "no effect"],
            [:null_stream, 0, :nccl, "-y", "--stream_null N", "only 0"],
            [:cta_policy, 0, :nccl, "-x", "--cta_policy N", "only 0"],
            [:device_api, 0, :nccl, "-D", "--device_implementation N", "only 0"],
            [:cta_count, 0, :nccl, "-V", "--device_cta_count N", "only 0"],
            [:op, "sum", :text, "-o", "--op OP", "sum, prod, min, max, avg, mulsum or all (sum)"],
            [:dtype, "float32", :text, "-d", "--datatype DTYPE", "a dtype, nccl-tests' name for one, or all (float32)"],
            [:root, "0", :text, "-r", "--root RANK", "a rank or all (0)"],
            [:ranks, nil, 1, "--ranks N", "ranks, shared out over the devices (4, or one a GPU)"],
            [:processes, 1, 1, "--processes N", "processes to share the ranks out over; one rank each by default (1)"],
            [:hosts, nil, 1, "--hosts N", "hosts that the processes stand in for, joined by UCX"],
            [:tensors, nil, 1..10_000, "--tensors N", "sets of tensors that the calls take in turn (2 to 16, by size)"],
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
            check_combinations
            check_graphs if @values[:graphs].positive?
            @values[:foreign] = true if @values[:register]&.zero?
          end

          private

          def check_combinations
            values => { hosts:, processes:, skipped:, foreign:, register:, output: }
            fault = {
              "--hosts needs at least as many --processes" => hosts && hosts > processes,
              "--per_iter_skip must be below --iters" => skipped >= values[:iterations],
              "--foreign memory cannot be registered, as -R asks" => foreign && register&.positive?,
              "--output_file must end in .json" => output && !output.end_with?(".json")
            }.find { |_, is_wrong| is_wrong }
            raise ArgumentError, fault.first if fault
          end

          def check_graphs
            values => { device:, blocking:, each_call: }
            raise ArgumentError, "--cudagraph needs GPUs" if device == "cpu"
            return unless blocking.odd? || each_call == 1

            raise ArgumentError, "--cudagraph cannot wait between calls, as -z 1, -z 3 and -I do"
          end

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
            return WholeNumber.parse(text, kind.is_a?(Range) ? kind : (kind..), flag) unless kind == :nccl

            text == "0" ? 0 : raise(ArgumentError, "#{flag} takes only 0: its other values are particular to NCCL")
          end
        end
      end
    end
  end
end
