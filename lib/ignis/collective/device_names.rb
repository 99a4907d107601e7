# frozen_string_literal: true

module Ignis
  module Collective
    # Devices by the names that other libraries give them: "cpu", :cuda, "cuda:1" or a Torch::Device.
    module DeviceNames
      GPU = /\A(?:cuda|gpu)(?::(?<id>\d{1,9}))?\z/

      class << self
        # A GPU id or +:cpu+ for such a name, and anything else unchanged. The block gives the GPU for a name without
        # a number, which is otherwise the first.
        def resolve(device)
          name = name_of(device)
          return :cpu if ["cpu", "cpu:0"].include?(name)

          match = GPU.match(name) or return device
          match[:id]&.to_i || (block_given? ? yield : 0)
        end

        private

        def name_of(device)
          is_torch = defined?(::Torch::Device) && ::Torch::Device === device # rubocop:disable Style/CaseEquality
          device.to_s.b if is_torch || (device in String | Symbol)
        end
      end
    end
    private_constant :DeviceNames
  end
end
