# frozen_string_literal: true

require_relative "data_parallel/replica"
require_relative "data_parallel/slot"
require_relative "data_parallel/differences"
require_relative "data_parallel/compressor"

module Ignis
  module Collective
    # Trains a Torch.rb model on several ranks, each with its own share of the data.
    #
    #   parallel = DataParallel.new(model, Communicator.from_env)
    #   loss.backward
    #   parallel.sync_gradients
    #   optimizer.step
    #
    # Every process must make the same calls.
    class DataParallel
      attr_reader :model, :communicator, :compress

      # Gives every rank the parameters and buffers of rank +root+. Raises MismatchError if the models differ in more
      # than their values. With several local ranks, +model+ is an Array of one each.
      def initialize(model, communicator, compress: nil, root: 0)
        Communicator.__send__(:check_instance, communicator)
        @model = model
        @communicator = communicator
        @root = root
        guarded do
          @compress = check_compress(compress)
          @replicas = replicas_of(model)
          @compressor = Compressor.new(communicator.devices)
        end
        broadcast("DataParallel.new", &:parameters_and_buffers)
      end

      # Replaces every gradient by its mean over all ranks, in one operation. One that is nil on some ranks counts as
      # zero there, and one that is nil on all stays nil. With <tt>compress: :bfloat16</tt>, float32 gradients pass
      # between processes in that dtype.
      def sync_gradients(compress: @compress)
        gradients = nil
        reports = gather do
          gradients = @replicas.map(&:gradients)
          ["sync_gradients#{" with compress: :#{compress}" if check_compress(compress)}", report(gradients)]
        end
        wanted = wanted_by_any(reports.flat_map { |text| text.split("\n") }, gradients.first.size)
        lists = guarded { @replicas.zip(gradients).map { |replica, own| replica.describe(own, wanted) } }
        compress && communicator.world_size > 1 ? average_compressed(lists) : average(lists)
        self
      end

      # Gives every rank the root's buffers, such as BatchNorm's statistics, which each rank otherwise keeps for itself.
      def sync_buffers = broadcast("sync_buffers", &:buffers)

      def inspect = "#<#{self.class} rank=#{communicator.rank}/#{communicator.world_size} compress=#{compress.inspect}>"
      alias to_s inspect

      private

      def guarded(&) = communicator.__send__(:guarded, &)
      def gather(&) = communicator.__send__(:gather_strings, &)

      def check_compress(compress)
        return compress if [nil, false, :bfloat16].include?(compress)

        raise ArgumentError, "Invalid compress: #{compress.inspect}. Valid: :bfloat16 or nil"
      end

      def replicas_of(model)
        models = model.is_a?(Array) ? model : [model]
        devices = communicator.devices
        return models.zip(devices).map { |own, device| Replica.new(own, device) } if models.size == devices.size

        raise ArgumentError, "Expected #{devices.size} models, one a local rank, got #{models.size}"
      end

      def broadcast(subject, &)
        tensors = guarded { @replicas.map(&) }
        compare(subject, tensors)
        own = tensors.map(&:values).transpose
        dense = guarded { own.map { |same| same.map { |tensor| tensor.detach.contiguous } } }
        dense.each { |same| communicator.broadcast!(same, root: @root) }
        own.flatten(1).zip(dense.flatten(1)) do |tensor, received|
          write_back(tensor, received) unless tensor.contiguous?
        end
        self
      end

      # The elements of an expanded tensor share memory, so it gets new memory instead.
      def write_back(tensor, received)
        ::Torch.no_grad { tensor.stride.include?(0) ? tensor.set!(received) : tensor.copy!(received) }
      end

      # Raises in every process unless all ranks have the same names, shapes and dtypes.
      def compare(subject, tensors)
        texts = gather { [subject, JsonValue.dump(tensors.map { |named| Differences.outline(named) })] }
        Differences.check(texts.flat_map { |text| JsonValue.load(text, false) })
      end

      # A line a local rank: what its parameters are, and which of them lack a gradient.
      def report(gradients)
        lines = @replicas.zip(gradients).map do |replica, own|
          own.all? ? replica.digest : [replica.digest, *own.each_index.reject { |index| own[index] }].join(" ")
        end
        lines.join("\n")
      end

      # The indices of the parameters that have a gradient on some rank.
      def wanted_by_any(reports, count)
        lines = reports.uniq.map(&:split)
        compare("sync_gradients", @replicas.map(&:parameters)) if lines.map(&:shift).uniq.size > 1
        (0...count).to_a - lines.inject(:&).map(&:to_i)
      end

      def average(lists) = communicator.all_reduce_many(lists, op: :avg)

      def average_compressed(lists)
        wide, rest = lists.map { |list| list.partition { |gradient| gradient.dtype == :float32 } }.transpose
        packed = guarded { @compressor.narrow(wide) }
        average(packed.zip(rest).map { |buffer, others| [buffer, *others] })
        @compressor.widen(wide)
      end
    end
  end
end
