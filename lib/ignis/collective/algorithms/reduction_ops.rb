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
          def sum(*operands) = execute(:sum, *operands)
          def prod(*operands) = execute(:prod, *operands)
          def min(*operands) = execute(:min, *operands)
          def max(*operands) = execute(:max, *operands)

          # Only adds: the caller divides.
          def avg(one, other, result, count, dtype, stream = nil, _n_participants = nil)
            execute(:avg, one, other, result, count, dtype, stream)
          end

          def execute(op, one, other, result, count, dtype, stream = nil)
            raise ArgumentError, "Invalid reduction op: #{op}. Valid: #{OPS}" unless OPS.include?(op)

            bytes = Face.natural(count, "count") * Face.element_size(dtype)
            target, *operands = Face.views([result, one, other], bytes, dtype, 3)
            fold(target, operands.sort_by { _1.address == target.address ? 0 : 1 }, op == :avg ? :sum : op, stream)
            result
          end

          private

          def fold(target, (first, second), op, stream)
            comm = Face.communicator([target, second])
            # Every check comes before the first write.
            comm.reduce([target, second].map { _1.slice(0, 0) }, op:, stream:)
            if (second.address - target.address).abs < target.nbytes
              second = Buffer.empty(second.size, dtype: second.dtype, device: second.device).tap { Face.copy(_1, second, stream) }
            end
            Face.copy(target, first, stream)
            comm.reduce([target, second], op:, stream:)
          end
        end
        # rubocop:enable Metrics/ParameterLists
      end
    end
  end
end
