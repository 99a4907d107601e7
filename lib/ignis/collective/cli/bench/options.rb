# frozen_string_literal: true

require "optparse"
require_relative "sizes"

module Ignis
  module Collective
    module CLI
      module Bench
        # One line of the report. +sizes+ are element counts, one for each tensor of +all_reduce_many+.
        Case = Struct.new(:collective, :bytes, :sizes, :dtype, :op, :root, keyword_init: true)

        # The command line: nccl-tests' flags, and a few of ours.
        class Options
          COLLECTIVES = %w[all_reduce all_reduce_many broadcast reduce all_gather reduce_scatter all_to_all gather
                           scatter send_recv].freeze
          REDUCING = %w[all_reduce all_reduce_many reduce reduce_scatter].freeze
          ROOTED = %w[broadcast reduce gather scatter].freeze
          NCCL_DTYPES = { "float" => "float32", "half" => "float16", "double" => "float64",
                          "f8e4m3" => "float8_e4m3", "f8e5m2" => "float8_e5m2" }.freeze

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
            [:algorithm, "auto", :text, "--algorithm NAME", "#{ALGORITHMS.join(", ")} (auto)"],
            [:sizes, nil, :text, "--sizes FILE", "for all_reduce_many: a line a tensor, ending in its element count"],
            [:offset, 0, :bytes, "--offset BYTES", "start each tensor this far off its aligned address (0)"],
            [:json, false, :switch, "--json", "print one JSON object a line"]
          ].freeze

          attr_reader :collective, :help

          def initialize(arguments)
            @values = FLAGS.to_h { |key, default| [key, default] }
            @help = nil
            names = parser.parse(arguments)
            raise ArgumentError, "--cudagraph takes only 0: calls are not captured" if self[:graphs] != "0"
            raise ArgumentError, "--hosts needs at least as many --processes" if self[:hosts]&.>(self[:processes])

            @collective = help ? nil : collective_named(names)
          end

          def [](key) = @values.fetch(key)

          # Under a launcher, each process is one rank, on the device of its local rank.
          def launched(place)
            return self if place[:world_size] == 1

            device = gpu_ids&.then { |ids| ids[place[:local_rank] % ids.size] } || :cpu
            tap { @values.update(processes: place[:world_size], device: device.to_s) }
          end

          def host_of(process) = self[:hosts] && (process * self[:hosts] / self[:processes])

          # One a rank, over all processes.
          def devices
            ids = gpu_ids || [:cpu]
            count = [rank_count(ids), Native::MAX_RANKS + 1].min
            if self[:processes] > Native::MAX_RANKS || (count % self[:processes]).positive?
              raise ArgumentError, "--processes must divide the number of ranks, up to #{Native::MAX_RANKS}"
            end

            Array.new(count) { |rank| ids[rank * ids.size / count] }
          end

          # One process's keywords for Communicator.new.
          def ranks(process)
            own = devices.then { |all| all.each_slice(all.size / self[:processes]).to_a[process] }
            own.first == :cpu ? { host_ranks: own.size } : { gpu_ids: own }
          end

          def cases(ranks)
            counts = self[:sizes] && Sizes.read(self[:sizes])
            sweep = counts ? [0] : Sizes.sweep(*@values.values_at(:min, :max, :step, :factor))
            cases = dtypes.product(ops, roots(ranks), sweep).map do |dtype, op, root, bytes|
              Case.new(collective: collective.to_sym, bytes:, sizes: counts, dtype:, op:, root:)
            end
            without_refused(cases) * self[:cycles]
          end

          private

          # A plan refuses an integer average, which should not end a sweep over all dtypes or ops.
          def without_refused(cases)
            return cases if %w[auto direct].include?(self[:algorithm])

            allowed = cases.reject { |job| job.op == :avg && job.dtype.match?(/int/) }
            allowed.empty? ? cases : allowed
          end

          def parser
            OptionParser.new("Usage: ignis-collective bench #{COLLECTIVES.join("|")} [options]") do |parser|
              FLAGS.each do |key, _, kind, *lines|
                flag = lines.grep(/\A--/).first.split.first
                parser.on(*lines) { |text| @values[key] = convert(text, kind, flag) }
              end
              parser.on("-h", "--help") { @help = parser.help }
            end
          end

          def convert(text, kind, flag)
            return text if %i[text switch].include?(kind)
            return Sizes.parse(text) if kind == :bytes
            return text.to_i if text.match?(/\A\d+\z/) && text.to_i >= kind

            raise ArgumentError, "#{flag} takes a whole number of at least #{kind}, got #{text.inspect}"
          end

          def collective_named(names)
            name = COLLECTIVES.find { |known| known.delete("_") == names.first&.delete_suffix("_perf")&.delete("_-") }
            raise ArgumentError, "bench takes one of #{COLLECTIVES.join(", ")}; got #{names}" unless name && names.one?
            return name if (name == "all_reduce_many") == !self[:sizes].nil?

            raise ArgumentError, "all_reduce_many needs --sizes FILE, and no other collective takes it"
          end

          def rank_count(ids)
            self[:ranks] || (self[:processes] if self[:processes] > 1) || requested_gpus || (ids.one? ? 4 : ids.size)
          end

          def requested_gpus = self[:gpus] && (self[:gpus] * self[:threads])

          def gpu_ids
            device = self[:device] || (self[:gpus] || Collective.gpu_count.positive? ? "gpu" : "cpu")
            case device
            when "cpu" then nil
            when "gpu" then Array.new((requested_gpus || Collective.gpu_count).clamp(1, Native::MAX_RANKS)) { |id| id }
            when /\A\d+(,\d+)*\z/ then device.split(",").map(&:to_i)
            else raise ArgumentError, "--device takes cpu, gpu, or GPU ids such as 0,1; got #{device.inspect}"
            end
          end

          def dtypes = choose("--datatype", NCCL_DTYPES.fetch(self[:dtype], self[:dtype]), DTYPES)

          def ops
            chosen = choose("--op", self[:op], REDUCTION_OPS)
            REDUCING.include?(collective) ? chosen : [nil]
          end

          def roots(ranks) = ROOTED.include?(collective) ? choose("--root", self[:root], (0...ranks).to_a) : [nil]

          def choose(flag, text, choices)
            chosen = choices.select { |choice| text == "all" || choice.to_s == text }
            raise ArgumentError, "#{flag} takes #{choices.join(", ")} or all; got #{text.inspect}" if chosen.empty?

            chosen
          end
        end
      end
    end
  end
end
