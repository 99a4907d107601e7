# frozen_string_literal: true

module Ignis
  module Collective
    class Replicas
      # A parameter, and where its gradient is. Each question to a tensor costs a good part of a microsecond, so this
      # asks fewer than the adapter does.
      class Slot
        # The gradient, as a tensor to reduce in place.
        attr_reader :described

        def self.check(name, parameter, gradient)
          if gradient.sparse?
            raise ArgumentError,
                  "The gradient of #{name} is sparse. Make its layer with sparse: false."
          end
          return if gradient.shape == parameter.shape

          raise ArgumentError, "#{name} has the shape #{parameter.shape}, but its gradient has #{gradient.shape}"
        end

        def initialize(name, parameter)
          @name = name
          @parameter = parameter
          @dtype = parameter.dtype
          @type_code = parameter._dtype
          @count = parameter.numel
          @on_gpu = parameter.cuda?
          @may_be_lazy = @dtype.start_with?("complex") || @count == 1
          nbytes = @count * Native::ELEMENT_SIZES.fetch(@dtype)
          @described = Tensor::Described.new(@on_gpu ? :adapted : :on_host, parameter, nil, nbytes, @dtype)
        end

        # Replaces a +gradient+ that is nil, or is not laid out as the parameter's plain copy would be. Tells autograd
        # that any other is about to be written. Returns whether it has moved since the last time.
        def locate(gradient)
          return replace(gradient) unless gradient && plain?(gradient)

          mark_written(gradient)
          return false if (address = gradient._data_ptr) == @described.address
          return replace(gradient) unless gradient.cuda? == @on_gpu

          @described.address = address
          true
        end

        # Gives the parameter a gradient in new memory, with the same values.
        def replace(gradient = @parameter.grad)
          Slot.check(@name, @parameter, gradient) if gradient
          dense = @parameter.detach.new_zeros(@parameter.shape)
          raise ArgumentError, "#{@name} has been resized. Make a new DataParallel." if dense.numel != @count

          @parameter.grad = gradient ? dense.copy!(gradient.detach) : dense
          @described.address = dense._data_ptr
          true
        end

        private

        # As the adapter does, without asking first whether the gradient itself requires one, which few do.
        def mark_written(gradient)
          gradient.transpose!(0, 0)
        rescue ::Torch::Error, RuntimeError
          Adapters::Torch.mark_written(gradient)
        end

        # Torch.rb lets a program give a parameter any tensor as its gradient.
        def plain?(gradient)
          gradient.contiguous? && gradient.numel == @count && gradient._dtype == @type_code &&
            !(@may_be_lazy && (gradient.conj? || gradient.neg?))
        end
      end
    end
  end
end
