# frozen_string_literal: true

module Ignis
  module Collective
    module Algorithms
      # Elementwise operations on +count+ elements of one device. Each returns +result+, which may be an operand.
      module ReductionOps
        OPS = Communicator::REDUCTION_OPS

        # The original gem fixes these parameters.
        # rubocop:disable Metrics/ParameterLists
        class << self
          def sum(one, two, result, count, dtype, stream = nil) = execute(:sum, one, two, result, count, dtype, stream)
          def min(one, two, result, count, dtype, stream = nil) = execute(:min, one, two, result, count, dtype, stream)
          def max(one, two, result, count, dtype, stream = nil) = execute(:max, one, two, result, count, dtype, stream)

          def prod(one, two, result, count, dtype, stream = nil)
            execute(:prod, one, two, result, count, dtype, stream)
          end

          # Only adds: the caller divides.
          def avg(one, two, result, count, dtype, stream = nil, _n_participants = nil)
            execute(:avg, one, two, result, count, dtype, stream)
          end

          def execute(op, one, two, result, count, dtype, stream = nil, _n_participants = nil)
            raise ArgumentError, "Invalid reduction op: #{op}. Valid: #{OPS}" unless OPS.include?(op)

            bytes = Common.natural(count, "count") * Common.element_size(dtype)
            target, *operands = Common.views([result, one, two], bytes, dtype, 3)
            operands.reverse! if Common.distance(operands.last, target).zero?
            fold(target, operands, op == :avg ? :sum : op, stream)
            result
          end

          private

          def fold(target, operands, op, stream)
            devices = Common.devices([*operands, target])
            raise ArgumentError, "The buffers must be on one device, but are on #{devices}" unless devices.uniq.one?

            first, second = operands
            comm = Common.communicator([target, second])
            # Every check comes before the first write.
            comm.reduce([target, second].map { _1.slice(0, 0) }, op:, stream:)
            second = apart(second, target, stream)
            Common.copy(target, apart(first, target, stream), stream) unless Common.distance(first, target).zero?
            comm.reduce([target, second], op:, stream:)
          end

          # The operand, or a copy of it if writing +target+ would change it.
          def apart(operand, target, stream)
            return operand if Common.distance(operand, target) >= target.nbytes

            Buffer.empty(operand.size, dtype: operand.dtype, device: operand.device)
                  .tap { |copy| Common.copy(copy, operand, stream) }
          end
        end
        # rubocop:enable Metrics/ParameterLists
      end
    end
  end
end
