# frozen_string_literal: true

module Ignis
  module Collective
    module Adapters
      # Prepended to a library's class. Its methods that free a tensor's memory then raise while a call is using
      # that memory, as Ruby's do for a locked String.
      class Guard < Module
        def initialize(adapter, names)
          super()
          names.each do |name|
            define_method(name) do |*arguments, **options, &block|
              Guard.check(adapter, self, name)
              super(*arguments, **options, &block)
            end
          end
        end

        def self.check(adapter, tensor, name)
          return unless Native.on_loan?(*adapter.memory(tensor, :read).values_at(:address, :nbytes))

          raise Error, "can't #{name} a #{tensor.class} while a collective is using its memory; wait for that first"
        rescue ArgumentError
          nil # No call would have taken it.
        end
      end
    end
  end
end
