# frozen_string_literal: true

module Ignis
  module Collective
    class Replicas
      # One rank's model. Its tensors are always in the order of their names.
      class Replica
        # The same for two models whose parameters have the same names, shapes and dtypes.
        attr_reader :digest

        # How often the model's parameters or modules have changed.
        attr_reader :changes

        # The BufferGroups of the modules that #parameters last found.
        attr_reader :buffer_groups

        # The BatchNorm layers among them.
        attr_reader :norms

        # Writes a parameter or a buffer of any layout. The elements of an expanded one share memory, so it gets new
        # memory instead.
        def self.overwrite(tensor, values)
          ::Torch.no_grad { tensor.stride.include?(0) ? tensor.set!(values.clone) : tensor.copy!(values) }
        end

        def initialize(model, device)
          unless defined?(::Torch::NN::Module) && model.is_a?(::Torch::NN::Module)
            raise ArgumentError, "Expected a Torch::NN::Module, got #{model.class}"
          end

          @model = model
          @device = Adapters::Torch.name_of(device)
          @modules = []
          @fingerprint = nil
          @changes = 0
          # The indices of gradients that are known not to overlap.
          @apart = nil
        end

        # By name. One that is tied to another comes once.
        def parameters
          take_stock unless fingerprint == @fingerprint
          @parameters
        end

        # The same in the order of the model's own list.
        def parameters_as_defined
          own = parameters
          @model.named_parameters.keys.map(&:to_s).select { |name| own.key?(name) }.to_h { |name| [name, own[name]] }
        end

        def buffers
          take_stock unless fingerprint == @fingerprint
          check(distinct({}.merge(*buffer_groups.map(&:named))))
        end

        def parameters_and_buffers = parameters.merge(buffers)

        # Those without the buffers that are registered as not persistent.
        def persistent = parameters.merge(buffers.slice(*@model.state_dict.keys))

        # The BufferGroups, with the buffers that the modules have now.
        def refresh_buffer_groups = buffer_groups.each { |group| group.refresh { |named| check(named) } }

        # One a parameter, or nil.
        def gradients = parameters.values.map(&:grad)

        # Those of the gradients at +indices+, as tensors to reduce in place.
        def describe(gradients, indices)
          slots = @slots.values_at(*indices)
          was_apart = @apart
          @apart = nil
          moved = indices.count { |index| @slots[index].locate(gradients[index]) }
          separate(slots) unless moved.zero? && indices == was_apart
          @apart = indices
          slots.map(&:described)
        end

        private

        # Autograd may give several parameters views of one gradient.
        def separate(slots)
          reach = 0
          slots.select { _1.described.nbytes.positive? }.sort_by { _1.described.address }.each do |slot|
            slot.described.address < reach ? slot.replace : reach = slot.described.address + slot.described.nbytes
          end
        end

        # Changes when a parameter or a module is replaced or added, as by +model.to+, or a buffer is added. Asking for
        # +named_parameters+ would take longer than all else that a step does in Ruby.
        def fingerprint = Native.fingerprint(@modules, ::Torch::NN::Parameter, ::Torch::NN::Module)

        def take_stock
          @parameters = check(distinct(@model.named_parameters))
          @slots = @parameters.map { |name, parameter| Slot.new(name, parameter) }
          @digest = Differences.digest(@parameters)
          modules = @model.named_modules
          @buffer_groups = BufferGroup.all_of(modules)
          @modules = modules.values
          @norms = @modules.grep(::Torch::NN::BatchNorm)
          @changes += 1
          @fingerprint = fingerprint
        end

        # Returns the tensors, if a call can take each once it is contiguous.
        def check(named)
          named.each do |name, tensor|
            unless tensor.device.to_s == @device
              raise ArgumentError, "The model's #{name} is on #{tensor.device}, but its rank is on #{@device}. Call " \
                                   "model.to(#{@device.inspect}) first, or give the communicator another device:."
            end
            Adapters.of(tensor).memory(tensor.sparse? ? tensor : tensor.detach.contiguous, :read)
          end
        end

        def distinct(named) = named.transform_keys(&:to_s).sort_by(&:first).uniq { |_, tensor| tensor.__id__ }.to_h
      end
    end
  end
end
