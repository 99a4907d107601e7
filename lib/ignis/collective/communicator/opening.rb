# frozen_string_literal: true

module Ignis
  module Collective
    class Communicator
      # The class methods that give a communicator which is ready for calls.
      module Opening
        # An initialized communicator. With a block, it is destroyed afterwards and the block's value returned.
        def open(**options, &) = lend(new(**options).initialize!, &)

        # The same with one local rank, placed by the launcher's variables. +device+ defaults to the local rank's GPU
        # if there is one, else +:cpu+. A process that the launcher has added to a running job joins that.
        def from_env(device: nil, timeout: 300, reproducible: false, &block)
          return join(device:, timeout:, reproducible:, &block) if LauncherEnv.joining?

          place = LauncherEnv.place
          ranks = one_rank(device) { place[:local_rank] }
          communicator = new(**ranks, **place.slice(:rank, :world_size), timeout:, reproducible:)
          lend(communicator.__send__(:watch_launcher).initialize!, &block)
        end

        # Waits until a running job admits this process with #grow, and returns its communicator. +master+ defaults to
        # the launcher's, and may be an Array of addresses to try. It takes +device+ as from_env does, or +gpu_ids+ or
        # +host_ranks+ as ::new does.
        def join(master: nil, device: nil, timeout: 300, reproducible: false, **ranks, &block)
          master ||= LauncherEnv.masters
          masters = (master.is_a?(Array) && master.any? ? master : [master]).map { Entrance.address(_1, "join") }
          raise ArgumentError, "join takes device:, gpu_ids: or host_ranks:, got #{ranks}" if device && ranks.any?

          ranks = one_rank(device) { LauncherEnv.joining_local_rank } if ranks.empty?
          joined = unstarted(master: masters.first, timeout:, reproducible:, **ranks).__send__(:join_job, masters)
          lend(joined, &block)
        end

        private

        # The block gives the local rank.
        def one_rank(device)
          device ||= Native.gpu_count.zero? ? :cpu : :cuda
          device = DeviceNames.resolve(device) { yield % [Native.gpu_count, 1].max }
          device == :cpu ? { host_ranks: 1 } : { gpu_ids: [device] }
        end

        # Refuses any other keyword of ::new.
        def unstarted(master:, timeout:, reproducible:, gpu_ids: nil, host_ranks: nil)
          new(gpu_ids:, host_ranks:, master:, timeout:, reproducible:)
        end

        def lend(communicator)
          return communicator unless block_given?

          begin
            yield communicator
          rescue StandardError, SignalException
            destroy_after_error(communicator)
            raise
          ensure
            communicator.destroy!
          end
        end

        # The block's own error is the one that says what went wrong.
        def destroy_after_error(communicator)
          communicator.destroy!
        rescue Error
          nil
        end

        def check_instance(object)
          raise ArgumentError, "Expected a Communicator, got #{object.class}" unless object.is_a?(Communicator)
        end
      end
      private_constant :Opening
    end
  end
end
