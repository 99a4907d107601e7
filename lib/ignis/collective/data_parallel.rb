# frozen_string_literal: true

require_relative "data_parallel/buffer_group"
require_relative "data_parallel/checksum"
require_relative "data_parallel/compressor"
require_relative "data_parallel/differences"
require_relative "data_parallel/drift_check"
require_relative "data_parallel/replica"
require_relative "data_parallel/replicas"
require_relative "data_parallel/slot"

module Ignis
  module Collective
    # Trains a Torch.rb model on several ranks, each with its own share of the data.
    #
    #   parallel = DataParallel.new(model, Communicator.from_env)
    #   loss.backward
    #   parallel.sync_gradients
    #   optimizer.step
    #
    # Every process must make the same calls. It follows its communicator through +heal!+ and +shrink+.
    class DataParallel
      # What a rank tells the others at the start of a step: digests of its parameters' and its buffers' outlines, the
      # state of each BufferGroup, its parameters' checksum if a check is due, and the indices of its nil gradients.
      Report = Struct.new(:parameters, :buffers, :buffer_states, :checksum, :missing)
      BUFFERS_DIFFER = "The ranks' buffers differ. If they are meant to, give DataParallel sync_buffers: false"
      private_constant :Report, :BUFFERS_DIFFER

      attr_reader :model, :compress

      # Gives every rank the parameters and buffers of rank +root+. Raises MismatchError if the models differ in more
      # than their values. With several local ranks, +model+ is an Array of one each. The other keywords are defaults
      # for #sync_gradients.
      def initialize(model, communicator, compress: nil, root: 0, sync_buffers: true, check: true)
        Communicator.__send__(:check_instance, communicator)
        @model = model
        @compress = compress
        @sync_buffers = sync_buffers
        @check = check
        @replicas = Replicas.new(communicator)
        @compressor = Compressor.new
        @drift_check = DriftCheck.new(@replicas)
        @replicas.as_one_call do
          @replicas.join(model, root) { check_compress(compress) }
          @replicas.broadcast("DataParallel.new", root, &:parameters_and_buffers)
        end
      end

      def communicator = @replicas.communicator

      # Replaces every gradient by its mean over all ranks, in one operation. One that is nil on some ranks counts as
      # zero there, and one that is nil on all stays nil. With <tt>compress: :bfloat16</tt>, float32 gradients pass
      # between processes in that dtype. With +sync_buffers+, every rank gets the root's buffers. With +check+, it
      # raises MismatchError within 100 calls if the ranks' parameters differ by more than rounding.
      def sync_gradients(compress: @compress, sync_buffers: @sync_buffers, check: @check)
        @replicas.as_one_call do
          gradients, reports = exchange_reports(compress, sync_buffers, check)
          @replicas.compare("sync_gradients", &:parameters) if differ?(reports, :parameters)
          @drift_check.run(reports.map(&:checksum)) if check
          equalize_buffers(reports) if sync_buffers
          average(gradients, reports, compress)
        end
        self
      end

      # Gives every rank the root's buffers, such as BatchNorm's statistics.
      def sync_buffers
        @replicas.as_one_call { @replicas.broadcast("sync_buffers", @replicas.root, &:buffers) }
        self
      end

      # Gives every rank the root's parameters and buffers again, as after one rank has loaded them.
      def sync_parameters(root: @replicas.root)
        @replicas.as_one_call { @replicas.broadcast("sync_parameters", root, &:parameters_and_buffers) }
        self
      end

      def inspect = "#<#{self.class} rank=#{communicator.rank}/#{communicator.world_size} compress=#{compress.inspect}>"
      alias to_s inspect

      private

      def check_compress(compress)
        return compress if [nil, false, :bfloat16].include?(compress)

        raise ArgumentError, "Invalid compress: #{compress.inspect}. Valid: :bfloat16 or nil"
      end

      # Returns each local rank's gradients, and the different Reports of all ranks.
      def exchange_reports(compress, sync_buffers, check)
        gradients = nil
        lines = @replicas.gather_lines do
          gradients = @replicas.local.map(&:gradients)
          has_peers = communicator.size > 1
          with_buffers = sync_buffers && has_peers
          is_due = check && has_peers && @drift_check.due?
          own = @replicas.local.zip(gradients).map { |replica, list| report(replica, list, with_buffers, is_due) }
          [subject(compress, sync_buffers, check), own]
        end
        [gradients, lines.uniq.map { |line| Report.new(*line.split(",", -1)) }]
      end

      # The call's name, with the options that every rank must share.
      def subject(compress, sync_buffers, check)
        options = [("compress: :#{compress}" if check_compress(compress)), ("sync_buffers: false" unless sync_buffers),
                   ("check: false" unless check)].compact
        options.empty? ? "sync_gradients" : "sync_gradients with #{options.join(", ")}"
      end

      # A Report as a line of text.
      def report(replica, gradients, with_buffers, with_checksum)
        groups = with_buffers ? replica.refresh_buffer_groups : []
        checksum = Checksum.of(replica.parameters.values) if with_checksum
        missing = gradients.each_index.reject { |index| gradients[index] }.join(" ") unless gradients.all?
        "#{replica.digest},#{groups.map(&:digest).join(" ")},#{groups.map(&:state).join(" ")},#{checksum},#{missing}"
      end

      def differ?(reports, field) = reports.any? { |report| report[field] != reports.first[field] }

      def equalize_buffers(reports)
        @replicas.compare("sync_gradients", BUFFERS_DIFFER, &:buffers) if differ?(reports, :buffers)
        reports.map { |report| report.buffer_states.split }.transpose.each_with_index do |states, index|
          @replicas.broadcast_buffer_group(index) unless BufferGroup.equal_everywhere?(states)
        end
      end

      def average(gradients, reports, compress)
        missing_everywhere = reports.map { |report| report.missing.split }.inject(:&).map(&:to_i)
        wanted = (0...gradients.first.size).to_a - missing_everywhere
        lists = @replicas.guarded do
          @replicas.local.zip(gradients).map { |replica, own| replica.describe(own, wanted) }
        end
        return average_compressed(lists) if compress && communicator.world_size > 1

        communicator.all_reduce_many(lists, op: :avg)
      end

      def average_compressed(lists)
        wide, rest = lists.map { |list| list.partition { |gradient| gradient.dtype == :float32 } }.transpose
        packed = @replicas.guarded { @compressor.narrow(wide, communicator.devices) }
        communicator.all_reduce_many(packed.zip(rest).map { |buffer, others| [buffer, *others] }, op: :avg)
        @compressor.widen(wide)
      end
    end
  end
end
