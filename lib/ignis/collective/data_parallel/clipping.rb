# frozen_string_literal: true

module Ignis
  module Collective
    class DataParallel
      # One clip_grad_norm: the Euclidean norm of the averaged gradients, and scaling them down to a limit.
      class Clipping
        # As in PyTorch.
        EPSILON = 1e-6

        def initialize(replicas, limit)
          unless limit.is_a?(Numeric) && limit.real? && limit >= 0
            raise ArgumentError, "The largest norm must be a number from 0 up, got #{limit.inspect}"
          end

          @replicas = replicas
          @limit = limit.to_f
        end

        # Returns the norm that the gradients had.
        def run(buckets)
          return clip_shards(buckets) if buckets&.shards&.any?

          lists = @replicas.local.map { |replica| replica.gradients.compact }
          scale(lists.flatten(1), sum_of_squares(lists.first))
        end

        private

        def clip_shards(buckets)
          synced = buckets.shards.select(&:synced?)
          raise Error, Shards::UNSYNCED if synced.empty?

          synced.each(&:check_mean).each(&:note_clipping)
          @replicas.announce("clip_grad_norm", @limit)
          own, common = buckets.means
          squares = @replicas.gather_values("clip_grad_norm(#{@limit})") { [sum_of_squares(own)] }
          scale(own + common, squares.sum + sum_of_squares(common))
        end

        # It waits for a GPU only once.
        def sum_of_squares(tensors)
          return 0.0 if tensors.empty?

          ::Torch.stack(tensors.map { |tensor| norm_of(tensor.data).double }).square.sum.item
        end

        def norm_of(tensor) = tensor.element_size < 4 ? tensor.norm(2, dtype: :float32) : tensor.norm

        def scale(tensors, squares)
          norm = Math.sqrt(squares)
          factor = @limit / (norm + EPSILON)
          tensors.each { |tensor| tensor.detach.mul!(factor) } if factor < 1
          norm
        end
      end
      private_constant :Clipping
    end
  end
end
