# frozen_string_literal: true

module Ignis
  module Collective
    module CLI
      class Check
        # One checked call. +call+ is a Bench::Case. If it is +foreign+, its tensors travel as another library's do,
        # and on GPUs it is on a stream.
        Case = Struct.new(:call, :algorithm, :foreign) do
          def to_s
            details = [call.dtype, call.op&.inspect, call.root&.then { "root #{_1}" }, "algorithm: :#{algorithm}"]
            "#{call.collective} of #{call.bytes} bytes in #{foreign ? "foreign memory" : "Buffers"} " \
              "(#{details.compact.join(", ")})"
          end
        end

        # The calls that are checked on an arrangement. Every process makes the same list.
        module Cases
          # For packets, for tiles, and for Buffers that are addressed where they lie. All end in part of a vector.
          SIZES = [4100, 300_004, (8 << 20) + 4].freeze
          LEAST_BYTES = 1024

          class << self
            def list(arrangement, most_bytes)
              sizes = [*SIZES[..-2].select { |bytes| bytes < most_bytes }, most_bytes]
              calls = sizes.product(Bench::Options::COLLECTIVES, ALGORITHMS, [false, true])
              cases = calls.each_with_index.map do |(bytes, collective, algorithm, foreign), index|
                Case.new(call(collective, bytes, root: index % arrangement.devices.size), algorithm, foreign)
              end
              return cases unless arrangement.every_dtype

              # A switch has instructions of its own for each dtype.
              cases += arithmetic(sizes.first(1), :multicast) if arrangement.several_gpus?
              cases + arithmetic(sizes.first(2), :direct)
            end

            private

            def arithmetic(sizes, algorithm)
              sizes.product(DTYPES, Communicator::REDUCTION_OPS).map do |bytes, dtype, op|
                Case.new(call("all_reduce", bytes, dtype:, op:), algorithm, false)
              end
            end

            def call(collective, bytes, dtype: :float32, op: :sum, root: 0)
              Bench::Case.new(collective: collective.to_sym, bytes:, dtype:,
                              sizes: ([bytes / 8, 1, (bytes / 8) - 1] if collective == "all_reduce_many"),
                              op: (op if Bench::Options::REDUCING.include?(collective)),
                              root: (root if Bench::Options::ROOTED.include?(collective)))
            end
          end
        end
      end
    end
  end
end
