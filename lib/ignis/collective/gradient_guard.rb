# frozen_string_literal: true

module Ignis
  module Collective
    # Makes a +backward+ raise where it reaches the result of a plain collective, whose gradient it would get wrong.
    #
    # Torch.rb cannot define a step of autograd. So the result takes no elements, in place, from an empty tensor whose
    # own +backward+ is sure to fail. That launches no kernel, and the tensor's shape tells the failure from all others.
    module GradientGuard
      SHAPE = [0, 9, 7, 14, 9, 19].freeze
      MESSAGE = "backward has reached the result of a collective, which has no gradient. Make that call through " \
                "Ignis::Collective::Autograd, or give it tensor.detach.clone if no gradient is to pass."

      # Prepended to Torch::Tensor.
      module Explanation
        def backward(...)
          super
        rescue ::Torch::Error, RuntimeError => e
          raise unless e.message.include?(SHAPE.inspect)

          raise Error, MESSAGE, cause: nil
        end
      end

      class << self
        # Guards the results of a call if autograd follows any of its inputs. Returns them.
        def cover(results, inputs)
          return results unless results&.any? && inputs.any? { |input| Adapters.requires_grad?(input) }

          results.each { |result| add(result) if ::Torch::Tensor === result } # rubocop:disable Style/CaseEquality
        end

        # A parameter that is overwritten, also through a view, is still a variable of its own.
        def add(tensor)
          return unless ::Torch.grad_enabled?
          return if tensor.requires_grad? && (tensor.leaf? || tensor.instance_variable_get(:@ignis_guarded))

          @explained ||= ::Torch::Tensor.prepend(Explanation)
          tensor.put!(::Torch.empty([0], dtype: :int64, device: tensor.device), failing_source(tensor))
          tensor.instance_variable_set(:@ignis_guarded, true) unless tensor.frozen?
        rescue ::Torch::Error, RuntimeError => e
          raise unless e.message.include?("view")
        end

        private

        def failing_source(tensor)
          saved = ::Torch.empty(SHAPE, requires_grad: true).exp
          Adapters::Torch.mark_written(saved)
          saved.to(tensor.device, dtype: tensor.dtype)
        end
      end
    end
    private_constant :GradientGuard
  end
end
