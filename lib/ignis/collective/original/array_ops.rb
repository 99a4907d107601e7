# frozen_string_literal: true

require_relative "common"

module Ignis
  module Collective
    # The original gem's front end for tensors.
    module ArrayOps
      class << self
        # In place. Returns +tensors+.
        def all_reduce(tensors, comm:, op: :sum, stream: nil)
          Communicator.__send__(:check_instance, comm)
          comm.all_reduce(tensors, op:, stream:)
        end

        # For each local rank, a new flat tensor with the concatenation of all: of its library if an adapter can make
        # one, and otherwise a Buffer.
        def all_gather(tensors, comm:, stream: nil)
          Communicator.__send__(:check_instance, comm)
          own = comm.__send__(:guarded) { comm.__send__(:per_rank, tensors).map { |tensor| measure(tensor) } }
          count, dtype = whole(comm.all_gather_object(own).flatten(1))
          into = comm.__send__(:guarded) do
            comm.__send__(:per_rank, tensors).zip(comm.devices).map do |tensor, device|
              comm.__send__(:blank, Adapters.maker_of(tensor), nil, count, dtype, device)
            end
          end
          comm.all_gather(tensors, into:, stream:)
        end

        private

        # Its bytes, and its dtype's name unless it is plain bytes.
        def measure(tensor)
          views = %i[uint8 int8].map { |plain| Native.borrow(tensor, nil, nil, plain) }
          [views.first.nbytes, (views.first.dtype.name if views.map(&:dtype).uniq.one?)]
        end

        # Plain bytes take the others' dtype. Among themselves they are float32 if they all divide into that.
        def whole(parts)
          sizes, names = parts.transpose
          dtype = names.compact.first&.to_sym || (sizes.all? { |size| (size % 4).zero? } ? :float32 : :uint8)
          [sizes.sum / Common.element_size(dtype), dtype]
        end
      end
    end
  end
end

Ignis::Collective.const_get(:Blockless).cover(Ignis::Collective::ArrayOps)
