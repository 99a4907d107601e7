# frozen_string_literal: true

module Ignis
  module Collective
    class DataParallel
      # Notices that a model's parameters or modules are no longer the same objects, as after +model.to+. Asking for
      # +named_parameters+ again would take longer than all else that a step does in Ruby.
      class Snapshot
        REGISTERS = %i[@parameters @modules].freeze
        IGNORED = [*REGISTERS, :@buffers, :@training, :@non_persistent_buffers_set].freeze

        def initialize(model)
          @modules = model.modules
          names = @modules.map(&:instance_variables)
          @count = names.sum(&:size)
          @slots = @modules.zip(names).flat_map { |owner, own| (own - IGNORED).map { |name| [owner, name] } }
          @registers = @modules.product(REGISTERS).filter_map { |owner, name| owner.instance_variable_get(name) }
          @held = held
        end

        def current? = @modules.sum { |owner| owner.instance_variables.size } == @count && held.eql?(@held)

        private

        # Other values may change freely, as a counter or a cached activation does.
        def held
          values = @slots.map do |owner, name|
            value = owner.instance_variable_get(name)
            value if value.is_a?(::Torch::NN::Parameter) || value.is_a?(::Torch::NN::Module)
          end
          @registers.each { |register| values.concat(register.values) unless register.empty? }
          values
        end
      end
      private_constant :Snapshot
    end
  end
end
