# frozen_string_literal: true

module Ignis
  module Collective
    # Runs the garbage collector as calls return new tensors of other libraries. Torch.rb does not tell Ruby how much
    # memory a tensor has, so results that the program drops would otherwise fill the device.
    module ResultGarbage
      # The bytes of results between two collections.
      HOST_ALLOWANCE = 128 << 20
      GPU_ALLOWANCE = 1 << 30
      # A result that was kept for a while is old, and only a full collection frees it.
      FULL_EVERY = 4
      @spent = 0.0
      @collections = 0

      class << self
        # Comes before such a tensor is made.
        def make_room(nbytes, device)
          collect if @spent >= 1
          @spent += nbytes.fdiv(device == :cpu ? HOST_ALLOWANCE : GPU_ALLOWANCE)
        end

        private

        def collect
          @spent = 0.0
          was_disabled = GC.disable
          return if was_disabled

          GC.enable
          @collections += 1
          GC.start(full_mark: (@collections % FULL_EVERY).zero?)
        end
      end
    end
    private_constant :ResultGarbage
  end
end
