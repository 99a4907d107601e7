# frozen_string_literal: true

module Ignis
  module Collective
    class Replicas
      # Some of a model's buffers, which are compared and broadcast together. A model has up to two groups: the running
      # statistics of its normalization layers, which change in every step, and the rest, which are mostly constants.
      class BufferGroup
        STATISTICS = %w[running_mean running_var num_batches_tracked].freeze
        # The state of a group that is not worth comparing.
        CHANGED = "changed"

        # Where a module keeps one buffer.
        Entry = Struct.new(:name, :owner, :key, :variable) do
          # Assigning to the variable does not change what Torch.rb has registered, and +forward+ reads the variable.
          def tensor
            assigned = owner.instance_variable_get(variable)
            assigned.is_a?(::Torch::Tensor) ? assigned : owner.instance_variable_get(:@buffers)[key]
          end
        end

        # +modules+ are a model's, by name.
        def self.all_of(modules)
          entries = modules.flat_map do |prefix, owner|
            keys = owner.instance_variable_get(:@buffers)&.keys || []
            keys.map { |key| Entry.new([prefix, key].join(".").delete_prefix("."), owner, key, :"@#{key}") }
          end
          statistics, others = entries.sort_by(&:name).partition { |entry| STATISTICS.include?(entry.key.to_s) }
          [(new(statistics, true) if statistics.any?), (new(others, false) if others.any?)].compact
        end

        # +states+ has each rank's #state.
        def self.equal_everywhere?(states) = states.uniq.size == 1 && states.first != CHANGED

        # The same for two groups whose buffers have the same names, shapes and dtypes.
        attr_reader :digest

        def initialize(entries, are_statistics)
          @entries = entries
          @are_statistics = are_statistics
          @tensors = []
          @shapes = nil
        end

        def named = @entries.to_h { |entry| [entry.name, entry.tensor] }.compact

        # Finds the buffers that the modules have now. If any is new, the block gets them all by name, to check them.
        def refresh
          tensors = @entries.map(&:tensor)
          shapes = tensors.map { |tensor| tensor&.shape }
          return if shapes == @shapes && tensors.zip(@tensors).all? { |tensor, known| tensor.equal?(known) }

          digest = Differences.digest(yield(named))
          @packs = nil unless digest == @digest
          @digest = digest
          @by_dtype = @entries.select(&:tensor).group_by { |entry| entry.tensor.dtype }.values
          @tensors = tensors
          @shapes = shapes
        end

        # One word, which is the same on two ranks whose buffers are equal.
        def state = @entries.any? { |entry| in_training?(entry) } ? CHANGED : Checksum.of(@tensors.compact)

        # A flat tensor for each dtype, with room for its buffers. They are kept, since Ruby's GC does not know how much
        # memory a dropped one holds.
        def packs
          @packs ||= begin
            lists = @by_dtype.map { |entries| entries.map { |entry| entry.tensor.data } }
            packs = lists.map { |list| list.first.new_empty([list.sum(&:numel)]) }
            @parts = packs.zip(lists).map { |pack, list| ::Torch::NN.unflatten_dense_tensors(pack, list) }
            packs
          end
        end

        # Copies the buffers into the packs.
        def pack
          packs.zip(@by_dtype) do |pack, entries|
            flat = ::Torch::NN.flatten_dense_tensors(entries.map { |entry| entry.tensor.data })
            pack.copy!(flat)
            flat.set!
          end
        end

        # Copies the packs into the buffers.
        def unpack = @by_dtype.zip(@parts) { |entries, parts| entries.zip(parts) { |entry, part| write(entry, part) } }

        private

        def in_training?(entry) = @are_statistics && entry.owner.training

        # A graph may still be waiting for its +backward+, which raises if autograd has seen a write to a buffer that it
        # saved. So a buffer that is equal is left alone. Statistics in training are written past autograd, as Torch's
        # own layers do, since their +backward+ does not read them.
        def write(entry, values)
          tensor = entry.tensor
          return tensor.data.copy!(values) if in_training?(entry)

          Replica.overwrite(tensor, values) unless ::Torch.equal(tensor, values)
        end
      end
    end
  end
end
