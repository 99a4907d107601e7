# frozen_string_literal: true

module Ignis
  module Collective
    class DataParallel
      # The Euclidean norm of many gradients, and scaling them down to a limit.
      module Clipping
        # As in PyTorch.
        EPSILON = 1e-6

        class << self
          def check(limit)
            return limit.to_f if limit.is_a?(Numeric) && limit.real? && limit >= 0

            raise ArgumentError, "The largest norm must be a number from 0 up, got #{limit.inspect}"
          end

          # It waits for a GPU only once.
          def sum_of_squares(tensors)
            return 0.0 if tensors.empty?

            ::Torch.stack(tensors.map { |tensor| norm(tensor.data).double }).square.sum.item
          end

          def scale(tensors, norm, limit)
            factor = limit / (norm + EPSILON)
            tensors.each { |tensor| tensor.detach.mul!(factor) } if factor < 1
          end

          private

          def norm(tensor) = tensor.element_size < 4 ? tensor.norm(2, dtype: :float32) : tensor.norm
        end
      end
      private_constant :Clipping
    end
  end
end
