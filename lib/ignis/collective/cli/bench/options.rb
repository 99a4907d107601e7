# frozen_string_literal: true

require_relative "flags"

module Ignis
  module Collective
    module CLI
      module Bench
        # One line of the report. +sizes+ are element counts, one for each tensor of +all_reduce_many+.
        Case = Struct.new(:collective, :bytes, :sizes, :dtype, :op, :root, keyword_init: true)

        # The ranks and the cases that a command line asks for.
        class Options
          COLLECTIVES = %w[all_reduce all_reduce_many broadcast reduce all_gather reduce_scatter all_to_all gather
                           scatter send_recv].freeze
          REDUCING = %w[all_reduce all_reduce_many reduce reduce_scatter].freeze
          ROOTED = %w[broadcast reduce gather scatter].freeze
          NCCL_DTYPES = { "float" => "float32", "half" => "float16", "double" => "float64",
                          "f8e4m3" => "float8_e4m3", "f8e5m2" => "float8_e5m2" }.freeze

          attr_reader :collective, :help

          def initialize(arguments)
            @values, names, @help = Flags.new(arguments).then { |flags| [flags.values, flags.names, flags.help] }
            @collective = help ? nil : collective_named(names)
          end

          # A Symbol or a Plan.
          def algorithm = @algorithm ||= PlanSource.algorithm(self[:algorithm])

          def [](key) = @values.fetch(key)
          def timeout = self[:timeout].zero? ? Float::INFINITY : self[:timeout]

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
            without_refused(cases)
          end

          private

          # Integers cannot be scaled, nor averaged by a plan. That should not end a sweep over all dtypes or ops.
          def without_refused(cases)
            refused = %w[auto direct].include?(self[:algorithm]) ? %i[mulsum] : %i[mulsum avg]
            allowed = cases.reject { |job| refused.include?(job.op) && job.dtype.match?(/int/) }
            allowed.empty? ? cases : allowed
          end

          def collective_named(names)
            name = COLLECTIVES.find { |known| known.delete("_") == names.first&.delete_suffix("_perf")&.delete("_-") }
            raise ArgumentError, "bench takes one of #{COLLECTIVES.join(", ")}; got #{names}" unless name && names.one?
            return name if (name == "all_reduce_many") == !self[:sizes].nil?

            raise ArgumentError, "all_reduce_many needs --sizes FILE, and no other collective takes it"
          end

          def rank_count(ids)
            return self[:ranks] || algorithm.ranks if algorithm.is_a?(Plan)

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
            chosen = self[:op] == "mulsum" ? [:mulsum] : choose("--op", self[:op], REDUCTION_OPS)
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
