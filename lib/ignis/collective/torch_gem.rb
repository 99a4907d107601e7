# frozen_string_literal: true

module Ignis
  module Collective
    # Loads the gem ignis-collective-torch, which has what Torch.rb lacks.
    module TorchGem
      class << self
        # Its TorchHooks, which +feature+ cannot do without.
        def hooks(feature)
          TrapSafe.load_library("ignis-collective-torch") unless defined?(TorchHooks)
          TorchHooks
        rescue LoadError => e
          raise Error, "#{feature} needs the gem ignis-collective-torch. Install it, and add it to the Gemfile if " \
                       "there is one (#{e.message})"
        end

        def hooks_if_installed
          hooks("")
        rescue Error
          nil
        end
      end
    end
    private_constant :TorchGem
  end
end
