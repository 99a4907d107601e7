# frozen_string_literal: true

module Ignis
  module Collective
    class DataParallel
      # A parameter, and what follows from it for its gradient. Torch gives both one dtype and device, and each
      # question to a tensor costs a good part of a microsecond.
      class Slot
        attr_reader :parameter

        def initialize(name, parameter)
          @name = name
          @parameter = parameter
          @dtype = parameter.dtype
          @element = Native::ELEMENT_SIZES.fetch(@dtype)
          @described = Tensor::Described.new(parameter.cuda? ? :adapted : :on_host, parameter, 0, 0, @dtype)
          @may_be_lazy = @dtype.start_with?("complex") || parameter.numel == 1
        end

        def float32? = @dtype == :float32

        # The +gradient+ as a tensor to reduce in place. One that is nil, strided, or at an address that another has
        # +taken+ is replaced first: autograd may give two parameters views of one gradient.
        def describe(gradient, taken)
          address = gradient._data_ptr if gradient && plain?(gradient)
          address = (gradient = replace(gradient))._data_ptr if address.nil? || (taken[address] && address != 0)
          taken[address] = true
          @described.address = address
          @described.nbytes = gradient.numel * @element
          @described
        end

        private

        def plain?(gradient) = gradient.contiguous? && !(@may_be_lazy && (gradient.conj? || gradient.neg?))

        def replace(gradient)
          if gradient&.sparse?
            raise ArgumentError, "The gradient of #{@name} is sparse. Make its layer with sparse: false."
          end

          dense = parameter.detach.new_zeros(parameter.shape)
          parameter.grad = gradient ? dense.copy!(gradient.detach) : dense
        end
      end
      private_constant :Slot
    end
  end
end
