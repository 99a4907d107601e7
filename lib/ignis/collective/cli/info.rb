# frozen_string_literal: true

require_relative "info/transports"
require_relative "multicast"
require_relative "nccl_library"

module Ignis
  module Collective
    module CLI
      # What this machine offers, and why it lacks the rest.
      module Info
        class << self
          def text
            failures, no_multicast = test_links
            matrix = tested_matrix
            [
              "ignis-collective #{VERSION}, Ruby #{RUBY_VERSION} (#{RUBY_PLATFORM})",
              section("Devices", [host, *gpus]),
              section("Health", health(matrix.device_ids)),
              section("Topology", topology(matrix) + failures),
              section("Transports", Transports.lines(matrix, no_multicast)),
              section("NCCL's interface", [nccl_library])
            ].join("\n\n")
          end

          private

          def section(title, lines) = [title, *lines.map { |line| "  #{line}" }].join("\n")

          # The section on devices says why a driver fails.
          def tested_matrix
            Topology::Detector.new.matrix
          rescue DeviceError
            Topology::Matrix.new([])
          end

          # Probes each link, and has a communicator of all GPUs run its self-test. That takes some memory on each.
          # Returns a line for each failure, and why there is no multicast.
          def test_links
            gpu_ids = usable_gpus
            return [[], "it needs two GPUs"] if gpu_ids.size < 2

            Topology::Detector.new.enable_all_p2p!
            Communicator.open(gpu_ids:) do |comm|
              [comm.explain(:all_reduce, bytes: 0).fetch(:failed_tests, []), Multicast.obstacle(comm)]
            end
          rescue Error, ArgumentError => e
            [["the links may not work as shown, since they cannot be tested: #{e.message}"], "it cannot be tested"]
          end

          def usable_gpus
            Array.new(Collective.gpu_count) { |id| id }
          rescue DeviceError
            []
          end

          def host = "cpu: #{Native.host_threads} threads, #{Native.instruction_set}"

          def gpus
            listed = DeviceManager.new.devices.values.map { |gpu| "#{describe(gpu)}, #{gpu.pci_bus_id}, #{gpu.uuid}" }
            [*listed, "driver: #{driver}"]
          rescue DeviceError => e
            ["no GPU: #{e.message}"]
          end

          def describe(gpu) = Native.hip_library ? "#{gpu} (#{Native.gpu_architecture(gpu.index)})" : gpu.to_s

          def driver
            major, minor = Native.driver_version.divmod(1000)
            hip = Native.hip_library
            hip ? "HIP #{major}.#{minor / 10} in #{hip}, #{amd_smi}" : "CUDA #{major}.#{minor / 10}, #{nvml}"
          end

          def health(gpus)
            readings = HealthMonitor.new(gpus).check!
            readings.empty? ? ["no GPU to read"] : readings.map { |id, reading| "GPU #{id}: #{reading}" }
          rescue TopologyError => e
            ["unknown: #{e.message}"]
          end

          def nvml
            "version #{Native.nvml_version}"
          rescue TopologyError => e
            "no NVML, so the kinds of link are guessed (#{e.message})"
          end

          def amd_smi
            Native.check_amd_smi
            "with AMD SMI; xGMI is shown as NVLink"
          rescue TopologyError => e
            "no AMD SMI, so links to hidden GPUs are staged (#{e.message})"
          end

          def topology(matrix)
            return ["no links: there are fewer than two GPUs"] if matrix.paths.empty?

            [*matrix.to_s.lines(chomp: true), "ring order: #{matrix.optimal_ring_order.join(" -> ")}"]
          end

          def nccl_library
            NcclLibrary.path
          rescue Error => e
            "unavailable: #{e.message}"
          end
        end
      end
    end
  end
end
