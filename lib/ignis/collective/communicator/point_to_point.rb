# frozen_string_literal: true

module Ignis
  module Collective
    class Communicator
      # Calls between two ranks. +size+ is in bytes: it takes only so much of each tensor, and lets them be raw
      # pointers. A send does not wait for its receive. Within one process a receive cannot wait either.
      module PointToPoint
        include Arguments
        include Results

        # The bytes that a message has for the kind and shape of its tensor.
        LONGEST_LABEL = 150
        UNLABELLED = "?"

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

        # The oldest message from +src_rank+, in a new tensor of the sender's kind, shape and dtype. It is a Buffer if
        # the sender's was one, or was plain bytes, or is of a library that this process has not loaded.
        def recv_tensor(src_rank:, dst_rank: nil)
          refuse_in_group("recv_tensor", "Use recv there.")
          from, to = pair(src_rank, dst_rank || local_ranks.first)
          TrapSafe.synchronize(@probe_lock, "recv_tensor") do
            recv(room_for(*@engine.probe(from, to), devices[local_index(to)]), src_rank: from, dst_rank: to)
          end
        end

        # Sends +tensor+ to rank +to+ and receives +into+ from rank +from+, at once. Returns +into+. The first
        # local rank does so; or all do, if each argument is an Array with an entry for each.
        def exchange(tensor, to:, into:, from:, dtype: nil, algorithm: :auto, stream: nil, async: false)
          Blockless.refuse(__method__) if block_given?
          listed = ->(given) { tensor.is_a?(Array) ? per_rank(given) : [given] }
          inputs, targets, outputs, sources = [tensor, to, into, from].map(&listed)
          sends = targets.zip(local_ranks).map { |target, rank| pair(rank, target) }
          recvs = sources.zip(local_ranks).map { |source, rank| pair(source, rank) }
          outcome = move(:exchange, inputs, outputs, [sends, recvs, labels(inputs)], nil,
                         [dtype, algorithm, stream, async])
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
          outcome = move(:send_recv, inputs, outputs, [*pairs, labels(inputs)], size, [dtype, algorithm, stream, async])
          result(outcome, async, pairs) { nil }
        end

        private

        def send_tensor(tensor, dest_rank:, src_rank: nil, size: nil, dtype: nil, algorithm: :auto, stream: nil,
                        async: false)
          Blockless.refuse(:send) if block_given?
          pairs = [[pair(src_rank || local_ranks.first, dest_rank)], NONE]
          outcome = move(:exchange, [tensor], NONE, [*pairs, labels([tensor])], size, [dtype, algorithm, stream, async])
          result(outcome, async, pairs) { nil }
        end

        def labels(inputs)
          return if inputs.all?(Buffer)

          texts = inputs.map { |input| label(Adapters.maker_of(input), input).to_s }
          texts.map { |text| text.bytesize > LONGEST_LABEL ? UNLABELLED : text }
        end

        def room_for(nbytes, dtype, label, device)
          if label == UNLABELLED
            raise ArgumentError, "The message's kind and shape take over #{LONGEST_LABEL} characters. Use recv."
          end

          name, *shape = label.split
          dtype ||= :uint8
          count = nbytes / Native::ELEMENT_SIZES.fetch(dtype)
          blank(Adapters.maker_named(name), shape.map(&:to_i), count, dtype, device)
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
