# frozen_string_literal: true

module Ignis
  module Collective
    class DataParallel
      # The steps of sync_gradients: the ranks' reports, the checks on them, and the mean.
      class Averaging
        # What a rank tells the others: digests of its parameters' and its buffers' outlines, the state of each
        # BufferGroup, its parameters' checksum if a check is due, the indices of its nil gradients, its weight, and
        # the three words of Buckets#report.
        Report = Struct.new(:parameters, :buffers, :buffer_states, :checksum, :missing, :weight, :layout, :stale,
                            :completed)
        BUFFERS_DIFFER = "The ranks' buffers differ. If they are meant to, give DataParallel sync_buffers: false"
        LAYOUTS_DIFFER = "The ranks' models define their parameters in different orders, or freeze different ones"

        # Without them, all gradients are averaged where they are, in one call.
        attr_accessor :buckets

        def initialize(replicas)
          @replicas = replicas
          @compressor = Compressor.new
          @drift_check = Replicas::DriftCheck.new(replicas)
          @buckets = nil
        end

        # +weights+ has one a local rank.
        def run(weights, compress, sync_buffers, check)
          gradients, lines = exchange_reports(weights, compress, sync_buffers, check)
          parsed = lines.uniq.to_h { |line| [line, Report.new(*line.split(",", -1))] }
          reports = parsed.values
          @replicas.compare("sync_gradients", &:parameters) if differ?(reports, :parameters)
          raise MismatchError, LAYOUTS_DIFFER if differ?(reports, :layout)

          @drift_check.run(reports.map(&:checksum)) if check
          equalize_buffers(reports) if sync_buffers
          average(gradients, reports, Weights.new(lines.map { |line| parsed[line].weight.to_r }), compress)
        end

        private

        def communicator = @replicas.communicator

        # Returns each local rank's gradients, and every rank's Report as a line of text.
        def exchange_reports(weights, compress, sync_buffers, check)
          gradients = nil
          lines = @replicas.gather_lines do
            words = @buckets&.report
            gradients = @replicas.local.map(&:gradients)
            has_peers = communicator.size > 1
            is_due = check && has_peers && @drift_check.due?
            own = @replicas.local.zip(gradients, weights).map do |replica, list, weight|
              [report(replica, list, sync_buffers && has_peers, is_due), weight, *words].join(",")
            end
            [subject(compress, sync_buffers, check), own]
          end
          [gradients, lines]
        end

        # The call's name, with the options that every rank must share.
        def subject(compress, sync_buffers, check)
          options = [("compress: :#{compress}" if compress), ("sync_buffers: false" unless sync_buffers),
                     ("check: false" unless check)].compact
          options.empty? ? "sync_gradients" : "sync_gradients with #{options.join(", ")}"
        end

        def report(replica, gradients, with_buffers, with_checksum)
          groups = with_buffers ? replica.refresh_buffer_groups : []
          checksum = Replicas::Checksum.of(replica.parameters.values) if with_checksum
          missing = gradients.each_index.reject { |index| gradients[index] }.join(" ") unless gradients.all?
          "#{replica.digest},#{groups.map(&:digest).join(" ")},#{groups.map(&:state).join(" ")},#{checksum},#{missing}"
        end

        def differ?(reports, field) = reports.any? { |report| report[field] != reports.first[field] }

        def equalize_buffers(reports)
          @replicas.compare("sync_gradients", BUFFERS_DIFFER, &:buffers) if differ?(reports, :buffers)
          reports.map { |report| report.buffer_states.split }.transpose.each_with_index do |states, index|
            @replicas.broadcast_buffer_group(index) unless Replicas::BufferGroup.equal_everywhere?(states)
          end
        end

        def average(gradients, reports, weights, compress)
          missing_everywhere = reports.map { |report| report.missing.split }.inject(:&).map(&:to_i)
          wanted = (0...gradients.first.size).to_a - missing_everywhere
          wire = compress if compress && communicator.world_size > 1
          return average_buckets(gradients, wanted, reports, weights, wire) if @buckets

          average_in_place(describe(gradients, wanted), weights, wire)
        end

        # For each local rank, the gradients at +indices+. Afterwards those are plain, and none is nil.
        def describe(gradients, indices)
          @replicas.guarded { @replicas.local.zip(gradients).map { |replica, own| replica.describe(own, indices) } }
        end

        def average_buckets(gradients, wanted, reports, weights, wire)
          indices = @replicas.local.first.parameters.keys.values_at(*wanted).zip(wanted).to_h
          whole = indices.reject { |name, _| @buckets.sharded?(name) }
          described = whole.keys.zip(describe(gradients, whole.values).first).to_h
          @buckets.average(reports, indices, weights, wire) do |left|
            average_in_place([described.select { |name, _| left.key?(name) }.values], weights, wire)
          end
        end

        def average_in_place(lists, weights, wire)
          @replicas.guarded do
            lists.zip(communicator.local_ranks) do |list, rank|
              weights.apply(list.map { |described| described.owner.grad }, rank) unless weights.factor(rank) == 1
            end
          end
          wire ? average_compressed(lists) : communicator.all_reduce_many(lists, op: :avg)
        end

        def average_compressed(lists)
          wide, rest = lists.map { |list| list.partition { |gradient| gradient.dtype == :float32 } }.transpose
          packed = @replicas.guarded { @compressor.narrow(wide, communicator.devices) }
          communicator.all_reduce_many(packed.zip(rest).map { |buffer, others| [buffer, *others] }, op: :avg)
          @compressor.widen(wide)
        end
      end
      private_constant :Averaging
    end
  end
end
