# frozen_string_literal: true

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
          views = comm.__send__(:guarded) { comm.__send__(:per_rank, tensors).map { |tensor| Buffer.wrap(tensor) } }
          count = comm.all_reduce_value(views.map(&:size))
          into = comm.__send__(:guarded) do
            views.zip(comm.__send__(:per_rank, tensors), comm.devices).map do |view, tensor, device|
              comm.__send__(:blank, Adapters.maker_of(tensor), nil, count, view.dtype, device)
            end
          end
          comm.all_gather(tensors, into:, stream:)
        end
      end
    end
  end
end
