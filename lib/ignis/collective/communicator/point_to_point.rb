# frozen_string_literal: true

module Ignis
  module Collective
    class Communicator
      # Calls between two ranks. +size+ is in bytes: it takes only so much of each tensor, and lets them be raw
      # pointers. A send does not wait for its receive. Within one process a receive cannot wait either.
      module PointToPoint
        include Arguments

        # Sends a copy of +tensor+ from +src_rank+, by default the first local rank. Returns nil.
        #
        #   send(tensor, dest_rank:, src_rank: nil, size: nil)
        #
        # With a method's name and no +dest_rank+, this is still Ruby's +send+.
        def send(first, *arguments, **options, &)
          return __send__(first, *arguments, **options, &) if names_method?(first, options)

          send_tensor(first, *arguments, **options, &)
        end

        # Fills +buffer+ with the oldest message from +src_rank+ to +dst_rank+, by default the first local rank.
        # With none pending from a rank of this process, it is a barrier if #send_recv has just filled +buffer+,
        # and otherwise raises. Returns +buffer+.
        def recv(buffer, src_rank:, dst_rank: nil, size: nil, dtype: nil, algorithm: :auto, stream: nil, async: false)
          Blockless.refuse(__method__) if block_given?
          pairs = [NONE, [pair(src_rank, dst_rank || local_ranks.first)]]
          outcome = recipient.transfer(:exchange, NONE, [buffer], pairs, size, dtype, algorithm, stream, async)
          result(outcome, async, pairs) { buffer }
        end

        # Sends +tensor+ to rank +to+ and receives +into+ from rank +from+, at once. Returns +into+. The first
        # local rank does so; or all do, if each argument is an Array with an entry for each.
        def exchange(tensor, to:, into:, from:, dtype: nil, algorithm: :auto, stream: nil, async: false)
          Blockless.refuse(__method__) if block_given?
          listed = ->(given) { tensor.is_a?(Array) ? per_rank(given) : [given] }
          inputs, targets, outputs, sources = [tensor, to, into, from].map(&listed)
          sends = targets.zip(local_ranks).map { |target, rank| pair(rank, target) }
          recvs = sources.zip(local_ranks).map { |source, rank| pair(source, rank) }
          outcome = recipient.transfer(:exchange, inputs, outputs, [sends, recvs], nil, dtype, algorithm, stream, async)
          result(outcome, async, [sends, recvs]) { into }
        end

        # Copies +buffer+ on +src_rank+ to +dst_buffer+ on +dst_rank+. The processes of both call it, and the buffer
        # of another process is ignored. Returns nil.
        def send_recv(buffer, src_rank:, dst_buffer:, dst_rank:, size: nil, dtype: nil, algorithm: :auto, stream: nil,
                      async: false)
          Blockless.refuse(__method__) if block_given?
          pairs = [[pair(src_rank, dst_rank)], NONE]
          inputs = local?(src_rank) ? [buffer] : NONE
          outputs = local?(dst_rank) ? [dst_buffer] : NONE
          outcome = recipient.transfer(:send_recv, inputs, outputs, pairs, size, dtype, algorithm, stream, async)
          result(outcome, async, pairs) { nil }
        end

        private

        def send_tensor(tensor, dest_rank:, src_rank: nil, size: nil, dtype: nil, algorithm: :auto, stream: nil,
                        async: false)
          Blockless.refuse(:send) if block_given?
          pairs = [[pair(src_rank || local_ranks.first, dest_rank)], NONE]
          outcome = recipient.transfer(:exchange, [tensor], NONE, pairs, size, dtype, algorithm, stream, async)
          result(outcome, async, pairs) { nil }
        end

        def names_method?(first, options)
          return first.is_a?(Symbol) unless first.is_a?(String)

          !options.key?(:dest_rank) && first.valid_encoding? && respond_to?(first, true)
        end

        def pair(from, to) = [check_rank(from), check_rank(to)]
      end
      private_constant :PointToPoint
    end
  end
end
