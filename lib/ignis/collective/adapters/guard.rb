# frozen_string_literal: true

module Ignis
  module Collective
    module Adapters
      # Prepended to a library's class. Its methods that free a tensor's memory then raise while a call is using
      # that memory, as Ruby's do for a locked String.
      class Guard < Module
        ALL_MEMORY = [0, (2**63) - 1].freeze

        # The block gives the +address:+ and +nbytes:+ of the memory that these methods could free.
        def initialize(names, &at_risk)
          super(&nil) # Module would evaluate the block.
          names.each do |name|
            define_method(name) do |*arguments, **options, &block|
              Guard.check(self, name, at_risk)
              super(*arguments, **options, &block)
            end
          end
        end

        def self.check(tensor, name, at_risk)
          return unless Native.on_loan?(*ALL_MEMORY)
          return unless Native.on_loan?(*at_risk.call(tensor).values_at(:address, :nbytes))

          raise Error, "can't #{name} a #{tensor.class} while a collective is using its memory; wait for that first"
        rescue ArgumentError
          nil # No call would have taken it.
        end
      end
    end
  end
end
