# frozen_string_literal: true

module Ignis
  module Collective
    module CLI
      module Info
        # Whether each transport is available, and why not.
        module Transports
          class << self
            def lines(matrix, no_multicast)
              states(matrix, no_multicast).map { |name, state| "#{name.to_s.ljust(14)}#{state}" }
            end

            def ucx? = ucx.start_with?("available")

            private

            def states(matrix, no_multicast)
              on_gpu = matrix.device_ids.empty? ? "unavailable: there is no GPU" : "available"
              {
                host_memory: "available",
                shared_memory: "available",
                device_memory: on_gpu,
                cuda_ipc: on_gpu,
                nvlink: between_gpus(matrix, :nvlink, "no pair of GPUs has NVLink and peer access"),
                multicast: no_multicast ? "unavailable: #{no_multicast}" : "available",
                pcie_p2p: between_gpus(matrix, :pcie_p2p, "every pair has NVLink, or must be staged"),
                host_staged: on_gpu,
                ucx:
              }
            end

            def ucx
              version, transports, takes_gpu_memory = Native.ucx
              gpu = takes_gpu_memory ? "with CUDA support" : "without CUDA support, so GPU tensors are staged"
              "available: UCX #{version} over #{transports.join(", ")}; #{gpu}"
            rescue TransportError => e
              "unavailable: #{e.message}"
            end

            def between_gpus(matrix, type, lack)
              pairs = matrix.paths.each_value.count { |path| path.interconnect_type == type } / 2
              return "available between #{pairs} pairs" if pairs.positive?

              "unavailable: #{matrix.paths.empty? ? "it needs two GPUs" : lack}"
            end
          end
        end
      end
    end
  end
end
