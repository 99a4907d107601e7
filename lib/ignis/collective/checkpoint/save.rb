# frozen_string_literal: true

module Ignis
  module Collective
    module Checkpoint
      # One Checkpoint.save. Each process writes its shard of the optimizer, and a share of what all have.
      class Save < Operation
        DRIFTED = "A checkpoint holds one model, but the ranks' parameters differ. Call sync_parameters, or save " \
                  "each part of a split model in a folder and with a communicator of its own"

        def run(state)
          start { state.is_a?(Hash) ? JsonValue.dump(state) : raise(ArgumentError, "state: must be a Hash") }
          check_equal_parameters
          optimizer = optimizer_outline
          @save = stage { @folder.begin_save if first? }.first
          written = stage { write_files }
          stage { commit(state, optimizer, written) }
        rescue CheckpointError
          @folder.abandon(@save) if @save && first?
          raise
        end

        private

        def subject = "Checkpoint.save"
        def replica = @replicas.local.first

        def check_equal_parameters
          Replicas::DriftCheck.new(@replicas, subject, DRIFTED).compare if communicator.size > 1
        end

        # All ranks' together.
        def optimizer_outline
          return if @states.empty?

          outlines = @replicas.gather_values(subject) { @states.map(&:outline) }
          common = outlines.map { |outline| outline.except("gradients", ("state" if @states.first.sharded?)) }
          key = common.first.keys.find { |name| common.map { |outline| outline[name].to_s }.uniq.size > 1 }
          raise MismatchError, "The ranks' optimizers differ in their #{key}, so they cannot be saved as one" if key

          outlines.first.merge(OptimizerState.union(outlines))
        end

        # Returns the manifest's entries for them.
        def write_files
          raise CheckpointError, "Rank #{communicator.rank} does not see #{@folder.path}. #{UNSHARED}" unless shared?

          pieces = @states.first&.tensors || {}
          pieces = pieces.slice(*own_share(pieces.transform_values(&:tensor))) unless @states.first&.sharded?
          [write("model", own_weights), write("random", generator_states),
           write("optimizer", pieces.transform_values(&:tensor), pieces.transform_values(&:start).compact)].compact
        end

        def shared? = File.directory?(File.join(@folder.path, @save))

        # The buffers may differ by rank, and are rank 0's.
        def own_weights
          parameters = replica.parameters
          parameters.slice(*own_share(parameters)).merge(first? ? replica.persistent.except(*parameters.keys) : {})
        end

        # The names of this process's share of tensors that all have. The largest go first, each to the emptiest.
        def own_share(named)
          loads = [0] * communicator.world_size
          named.sort_by { |name, tensor| [-tensor.numel, name] }.filter_map do |name, tensor|
            process = loads.index(loads.min)
            loads[process] += tensor.numel
            name if process == communicator.rank
          end
        end

        def generator_states
          hooks = TorchGem.hooks_if_installed or return {}
          generator_devices.each_with_index.to_h { |device, index| [index.to_s, hooks.generator_state(device)] }
        end

        def write(kind, tensors, starts = {})
          return if tensors.empty?

          name = format("%<kind>s-%<number>05d.safetensors", kind:, number: communicator.rank)
          crc32 = TensorFile.write(@folder.file(@save, name), tensors)
          { name:, kind:, process: communicator.rank, crc32:, starts: }
        end

        def commit(state, optimizer, written)
          return unless first?

          @folder.commit(@save, { state:, model: outline(replica.persistent), optimizer:, files: written.flatten })
          nil
        end
      end
      private_constant :Save
    end
  end
end
