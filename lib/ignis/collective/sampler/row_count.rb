# frozen_string_literal: true

module Ignis
  module Collective
    class Sampler
      # Finds how many rows a dataset has.
      module RowCount
        # The classes whose +size+ counts something else. They go by name, so that none need be loaded.
        MISLEADING = {
          "Hash" => "keys", "Struct" => "members", "String" => "characters", "Symbol" => "characters",
          "File" => "bytes", "Pathname" => "bytes", "StringIO" => "bytes", "Tempfile" => "bytes",
          "Torch::Utils::Data::DataLoader" => "batches"
        }.freeze

        class << self
          # A tensor's +size+ is its shape, or the number of all its elements.
          def of(dataset)
            return dataset if dataset.is_a?(Numeric)
            return dataset.shape.first if dataset.respond_to?(:shape)

            name = %i[size length].find { |method| dataset.respond_to?(method) }
            raise ArgumentError, "Expected a count, or a dataset with a size; got #{dataset.class}" unless name

            check_counts_rows(dataset, name)
            dataset.public_send(name)
          end

          private

          # A subclass with a +size+ of its own is trusted, and so is a Hash from indices to rows.
          def check_counts_rows(dataset, name)
            return check_counts_rows(dataset.__getobj__, name) if forwards?(dataset, name)

            unit = MISLEADING[Kernel.instance_method(:method).bind_call(dataset, name).owner.name]
            return if unit.nil? || (dataset.is_a?(Hash) && dataset.size.times.all? { |index| dataset.key?(index) })

            raise ArgumentError, "The size of a #{dataset.class} counts its #{unit}. Pass the rows, or their number."
          end

          def forwards?(dataset, name) = dataset.respond_to?(:__getobj__) && !dataset.class.method_defined?(name)
        end
      end
      private_constant :RowCount
    end
  end
end
