# frozen_string_literal: true

require_relative "adapters/guard"
require_relative "adapters/arrow"
require_relative "adapters/numo"
require_relative "adapters/cumo"
require_relative "adapters/nv_array"
require_relative "adapters/torch"

module Ignis
  module Collective
    # Finds the adapter of another library's tensor. Classes are known by name, so that no library need be loaded.
    module Adapters
      @registered = {
        "Arrow::Array" => Arrow, "Arrow::ChunkedArray" => Arrow, "Arrow::Column" => Arrow, "Cumo::NArray" => Cumo,
        "Ignis::NvArray" => NvArray, "Ignis::Shared::NvArray" => NvArray, "Numo::NArray" => Numo,
        "Torch::Tensor" => Torch
      }.transform_values(&:new).freeze
      @found = {}.compare_by_identity
      # The classes whose adapter is remembered, and so kept alive.
      REMEMBERED = 256

      class << self
        def register(tensor_class, adapter)
          key = tensor_class.is_a?(Module) ? tensor_class.name || tensor_class : tensor_class
          unless key.is_a?(Module) || (key.is_a?(String) && key.match?(/\A(::)?[[:upper:]#]\S*\z/))
            raise ArgumentError, "Expected a class or its name, got #{tensor_class.inspect}"
          end

          check_methods(adapter)
          @registered = @registered.merge((key.is_a?(String) ? -key.delete_prefix("::") : key) => adapter).freeze
          @found = {}.compare_by_identity
          nil
        end

        def of(tensor)
          found = @found
          found.fetch(tensor.class) do |kind|
            found.clear if found.size >= REMEMBERED
            found[kind] = search(kind)
          end
        end

        # The tensor's adapter, if that can make others of its kind.
        def maker_of(tensor)
          adapter = of(tensor) if Object === tensor # rubocop:disable Style/CaseEquality
          adapter if adapter.respond_to?(:empty)
        end

        # Whether autograd follows the tensor. No call's new tensor is followed, so such an input cannot stand for one.
        def requires_grad?(tensor)
          adapter = maker_of(tensor)
          adapter.is_a?(Torch) && tensor.requires_grad?
        end

        # What another process can know the adapter by.
        def name_of(adapter) = @registered.key(adapter).to_s

        # The adapter that makes tensors of that name, if this process has loaded their class.
        def maker_named(name)
          adapter = @registered[name]
          adapter if adapter.respond_to?(:empty) && name.match?(/\A[[:upper:]]/) && Object.const_defined?(name)
        end

        private

        def check_methods(adapter)
          return if adapter.respond_to?(:memory) && adapter.respond_to?(:empty) == adapter.respond_to?(:shape)

          raise ArgumentError, "An adapter needs memory(tensor, access), and both or neither of shape(tensor) and " \
                               "empty(shape, dtype, device); got #{adapter.inspect}"
        end

        def search(tensor_class)
          tensor_class.ancestors.lazy.filter_map { |kind| @registered[kind.name] || @registered[kind] }.first
        end
      end
    end
    private_constant :Adapters
  end
end
