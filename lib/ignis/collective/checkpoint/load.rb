# frozen_string_literal: true

module Ignis
  module Collective
    module Checkpoint
      # One Checkpoint.load. The processes check everything first, and then each reads the ranges that it needs.
      class Load < Operation
        # A file's tensor, which may be a flat range of a larger one, from element +start+.
        Stored = Struct.new(:file, :start)

        def run
          start
          return unless agree_on_pointer

          stage { open_files }
          stage { verify }
          stage { fill }
          @manifest["state"]
        end

        private

        def subject = "Checkpoint.load"

        def agree_on_pointer
          digests = stage { (@pointer = @folder.pointer_text)&.then { |text| Zlib.crc32(text) } }
          other = digests.index { |digest| digest != digests.first } or return @pointer
          raise CheckpointError,
                "Processes 0 and #{other} do not see the same checkpoint at #{@folder.path}. #{UNSHARED}"
        end

        def open_files
          save, @manifest = @folder.follow(@pointer)
          check_model
          check_optimizer unless @states.empty?
          needed = @manifest["files"].reject { |entry| entry["kind"] == "optimizer" && @states.empty? }
          @files = needed.map { |entry| [entry, TensorFile.new(@folder.file(save, entry["name"]))] }
          nil
        end

        def check_model
          own = outline(@replicas.local.first.persistent)
          saved = @manifest["model"]
          names = (own.keys | saved.keys).reject { |name| own[name] == saved[name] }
          return if names.empty?

          first = names.min
          raise CheckpointError, "#{@folder.path} is of another model: #{first} is #{saved[first] || "missing"} " \
                                 "there, but #{own[first] || "missing"} here. Tensors that differ: #{names.size}"
        end

        def check_optimizer
          saved = @manifest["optimizer"]
          misfit = saved ? @states.filter_map { |state| state.misfit(saved) }.first : "has not been saved"
          raise CheckpointError, "The optimizer of #{@folder.path} #{misfit}" if misfit
        end

        # Hosts may each have a copy, so each one's processes check all files between them.
        def verify
          neighbours = communicator.__send__(:local_world_size)
          @files.each_with_index do |(entry, file), index|
            next if index % neighbours != communicator.local_rank || file.crc32 == entry["crc32"]

            raise CheckpointError, "#{entry["name"]} in #{@folder.path} is damaged: its checksum has changed"
          end
          nil
        end

        def fill
          weights = index("model")
          @replicas.local.each do |replica|
            replica.persistent.each { |name, tensor| read(tensor, name, 0, weights.fetch(name)) }
          end
          saved = index("optimizer")
          @states.each do |state|
            state.adopt(@manifest["optimizer"])
            state.tensors.each do |name, piece|
              read(piece.tensor, name, piece.start || 0, saved.fetch(name)) if piece.tensor.numel.positive?
            end
          end
          restore_generators
          nil
        end

        # Where the tensors of one kind are Stored, by name.
        def index(kind)
          pairs = @files.select { |entry, _| entry["kind"] == kind }.flat_map do |entry, file|
            file.entries.keys.map { |name| [name, Stored.new(file, entry["starts"].fetch(name, 0))] }
          end
          pairs.group_by(&:first).transform_values { |same| same.map(&:last) }
        end

        # Fills a tensor with the saved elements from +start+ on.
        def read(tensor, name, start, stored)
          dense = tensor.detach.contiguous
          size = tensor.element_size
          stored.each do |one|
            first = [start, one.start].max
            count = [start + tensor.numel, one.start + (one.file.entries[name].nbytes / size)].min - first
            next unless count.positive?

            one.file.fill(dense.view([-1]).narrow(0, first - start, count), name, (first - one.start) * size)
          end
          Replicas::Replica.overwrite(tensor, dense) unless tensor.contiguous?
        end

        # A process that the saving run did not have keeps its own.
        def restore_generators
          _, file = @files.find { |entry, _| entry.values_at("kind", "process") == ["random", communicator.rank] }
          hooks = file && TorchGem.hooks_if_installed or return
          generator_devices.zip(file.tensors.values) { |device, state| hooks.restore_generator(device, state) if state }
        end
      end
      private_constant :Load
    end
  end
end
