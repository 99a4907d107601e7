# frozen_string_literal: true

module Ignis
  module Collective
    # Collectives that +backward+ goes through, for a model that is split among the ranks. Each takes this process's
    # Torch tensor, and returns a new one. They need the gem ignis-collective-torch.
    #
    #   hidden = first.call(Autograd.copy(x, comm)).relu       # each rank has some of the first layer's outputs
    #   y = Autograd.all_reduce(second.call(hidden), comm)     # and as many of the second's inputs
    #
    # #copy and #all_reduce are the way into and out of a part that the ranks share out. Around it, all compute the same
    # loss, which counts once. The other three are within such a part, where the ranks' gradients add up.
    module Autograd
      class << self
        # The same values. Its +backward+ sums the ranks' gradients.
        def copy(tensor, communicator)
          differentiate("copy", tensor, communicator) { |values| [values.clone, step(:reduced, communicator)] }
        end

        # The sum or mean of the ranks' tensors. Its +backward+ needs no other rank.
        def all_reduce(tensor, communicator, op: :sum)
          differentiate("all_reduce", tensor, communicator) do |values|
            agree(communicator, "all_reduce of #{values.shape} with op: :#{check_op(op)}")
            [reduced(values, communicator, op), step(:divided, op == :avg ? communicator.size : 1)]
          end
        end

        # The ranks' tensors, joined along +dim+, in which they may differ. Its +backward+ gives each rank the sum of
        # the gradients of its part.
        def all_gather(tensor, communicator, dim: 0)
          differentiate("all_gather", tensor, communicator) do |values|
            shape = values.shape.tap { |own| own[dim] = :any }
            lengths = agree(communicator, "all_gather of #{shape}", values.size(dim)).map(&:to_i)
            [joined(values, communicator, dim, lengths), step(:summed_part, communicator, dim, lengths)]
          end
        end

        # This rank's part of the sum, which is split along +dim+ into equal parts. Its +backward+ is an all-gather.
        def reduce_scatter(tensor, communicator, dim: 0)
          differentiate("reduce_scatter", tensor, communicator) do |values|
            lengths = [part_length(values, communicator, dim)] * communicator.size
            agree(communicator, "reduce_scatter of #{values.shape} along #{dim % values.dim}")
            [summed_part(values, communicator, dim, lengths), step(:joined, communicator, dim, lengths)]
          end
        end

        # Splits the tensor along +dim+ into a part a rank, and joins the parts that arrive. So does its +backward+.
        def all_to_all(tensor, communicator, dim: 0)
          differentiate("all_to_all", tensor, communicator) do |values|
            agree(communicator, "all_to_all of #{values.shape} along #{dim}")
            [swapped(values, communicator, dim), step(:swapped, communicator, dim)]
          end
        end

        private

        # The block gets plain values, and returns the result and the #step that is its +backward+.
        def differentiate(name, tensor, communicator)
          Communicator.__send__(:check_instance, communicator)
          communicator.__send__(:guarded) do
            hooks = TorchGem.hooks("Autograd")
            check(name, tensor, communicator)
            result, backward = yield(tensor.detach)
            next result unless tensor.requires_grad? && ::Torch.grad_enabled?

            hooks.attach(tensor, result.detach, &backward)
          end
        end

        # Calls a method on a gradient. A block that was made beside a tensor would keep that one's graph alive.
        def step(name, *arguments) = ->(gradient) { __send__(name, gradient, *arguments) }

        # The engine compares only numbers of bytes, so shapes go in the name of a call. Returns each rank's +word+.
        def agree(communicator, call, word = nil)
          communicator.__send__(:gather_strings) { ["Autograd.#{call}", word.to_s] }
        end

        def divided(values, count) = count == 1 ? values : values / count

        def check(name, tensor, communicator)
          communicator.__send__(:refuse_in_group, "Autograd.#{name}")
          communicator.__send__(:check_one_local_rank, "Autograd")
          raise ArgumentError, "Expected a Torch::Tensor, got #{tensor.class}" unless tensor.is_a?(::Torch::Tensor)
        end

        def check_op(op)
          %i[sum avg].include?(op) ? op : raise(ArgumentError, "Autograd takes op: :sum or :avg, got #{op.inspect}")
        end

        def dense(values) = values.detach.resolve_conj.resolve_neg.contiguous

        def blank(like, shape)
          ResultGarbage.make_room(shape.inject(like.element_size, :*), like.cuda? ? 0 : :cpu)
          like.new_empty(shape)
        end

        def reduced(values, communicator, op = :sum)
          communicator.all_reduce(dense(values), op:, into: blank(values, values.shape))
        end

        def part_length(values, communicator, dim)
          length, left_over = values.size(dim).divmod(communicator.size)
          return length if left_over.zero?

          raise ArgumentError, "Dimension #{dim} of #{values.shape} does not divide among #{communicator.size} ranks"
        end

        def joined(values, communicator, dim, lengths)
          rows = dense(values.transpose(0, dim))
          communicator.all_gather(rows, into: blank(rows, [lengths.sum, *rows.shape.drop(1)])).transpose(0, dim)
        end

        # A reduce-scatter's shares are equal, so unequal parts are cut from the whole sum.
        def summed_part(values, communicator, dim, lengths)
          own = lengths[communicator.rank]
          return reduced(values, communicator).narrow(dim, lengths.first(communicator.rank).sum, own) if lengths.uniq[1]

          rows = dense(values.transpose(0, dim))
          communicator.reduce_scatter(rows, into: blank(rows, [own, *rows.shape.drop(1)])).transpose(0, dim)
        end

        def swapped(values, communicator, dim)
          length = part_length(values, communicator, dim)
          rows = dense(values.transpose(0, dim))
          arrived = blank(rows, rows.shape)
          parts = [rows, arrived].map { |all| Array.new(communicator.size) { all.narrow(0, _1 * length, length) } }
          communicator.all_to_all(*parts)
          arrived.transpose(0, dim)
        end
      end
    end
  end
end
