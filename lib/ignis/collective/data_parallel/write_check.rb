# frozen_string_literal: true

module Ignis
  module Collective
    class DataParallel
      # Tells whether some tensors have been written or replaced. Torch.rb hides its count of a tensor's writes, but a
      # +backward+ checks that count. So this builds a graph on empty views of them, which launches no kernel.
      class WriteCheck
        # Any of the +tensors+ may be nil.
        def initialize(tensors)
          @addresses = addresses_of(tensors)
          views = tensors.compact.map { |one| (one.requires_grad? ? one.detach : one).as_strided([0], [1]) }
          return if views.empty?

          start = ::Torch.empty([0], device: views.first.device, requires_grad: true)
          @product = ::Torch.enable_grad { views.inject(start, :mul) }
        end

        # +tensors+ are those that are now in the places of the first.
        def written?(tensors)
          @product&.backward(@product.detach, retain_graph: true)
          addresses_of(tensors) != @addresses
        rescue ::Torch::Error, RuntimeError => e
          e.message.include?("modified by an inplace operation") or raise
        end

        private

        def addresses_of(tensors) = tensors.map { |tensor| tensor&._data_ptr }
      end
      private_constant :WriteCheck
    end
  end
end
