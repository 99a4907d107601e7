# frozen_string_literal: true

require_relative "../result_garbage"

module Ignis
  module Collective
    class Communicator
      # The new tensors that calls return: of a library's own kind where its adapter can make them, and else Buffers.
      #
      # Within one process they are made first, and written in place. Between processes only the call itself can tell
      # their sizes, so it fills Buffers, and carries a label with each sender's kind and shape.
      module Results
        private

        # The tensor as a Buffer, which tells the size of those to make.
        def view_of(tensor, dtype) = Native.borrow(tensor, dtype, nil, nil)

        # A +shape+ that does not hold +count+ elements gives way to a flat one.
        def blank(maker, shape, count, dtype, device)
          shape = [count] unless shape&.inject(1, :*) == count
          ResultGarbage.make_room(count * Native::ELEMENT_SIZES.fetch(dtype), device) if maker
          maker&.empty(shape, dtype, device) || Native.allocate_buffer(count, dtype, device)
        end

        # Whether a lone rank gets its input back in place of a copy.
        def returns_input?(inputs, algorithm)
          size == 1 && !algorithm.is_a?(Plan) && !Adapters.requires_grad?(inputs.first)
        end

        def shape_of(tensor) = Adapters.maker_of(tensor)&.shape(tensor)

        # Makes a call that fills +outputs+. +options+ are as for #copying.
        def move(kind, inputs, outputs, ranks, nbytes, options) # rubocop:disable Metrics/ParameterLists
          outcome = recipient.transfer(kind, inputs, outputs, ranks, nbytes, *options)
          GradientGuard.cover(outputs, inputs)
          outcome
        end

        # Runs a call that returns copies of tensors, and yields them. +options+ are its dtype, algorithm, stream and
        # async. +nbytes+ takes only so much of each tensor.
        def copying(kind, inputs, root, nbytes, options, &finish)
          refuse_in_group("#{kind} without into:", "Give it tensors to write to.") if open_group
          makers = inputs.map { |input| Adapters.maker_of(input) } unless inputs.all?(Buffer)
          makers = nil if makers&.none?
          return copying_apart(kind, inputs, [root, nbytes, makers], options, &finish) if world_size > 1

          outputs = blanks(kind, inputs, [root, nbytes, makers], options) if makers
          outcome = move(kind, inputs, outputs, root, nbytes, options)
          result(outcome, options.last) { |made| finish.call(outputs || made) }
        end

        def blanks(kind, inputs, (root, nbytes, makers), (dtype, _, stream))
          @engine.check_may_allocate(stream)
          dtype = view_of(inputs[makers.index(&:itself)], dtype).dtype
          counts = inputs.map { |input| Native.borrow(input, dtype, nbytes, nil).size }
          Array.new(%i[gather scatter].include?(kind) ? size : size * size) do |index|
            local, own, sender = route(kind, root, index)
            blank(makers[own || sender], shape_of(inputs[sender]), counts[sender], dtype, devices[local])
          end
        end

        # For a copy: the local rank that gets it, that rank's input if it has one, and in one process the input that
        # it is a copy of.
        def route(kind, root, index)
          local, from = index.divmod(size)
          case kind
          when :all_gather then [local, local, from]
          when :all_to_all then [local, (local * size) + from, (from * size) + local]
          when :gather then [local_index(root), local_index(root), index]
          else [index, nil, index]
          end
        end

        def copying_apart(kind, inputs, (root, nbytes, makers), options, &finish)
          labels = makers&.zip(inputs)&.map { |maker, input| label(maker, input) }&.join("\n")
          *, stream, async = options
          result(@engine.transfer(kind, inputs, labels, root, nbytes, *options), async) do |made|
            made = unpack(made, kind, root, makers, (stream unless async)) if makers || made.any?(Array)
            finish.call(GradientGuard.cover(made, inputs))
          end
        end

        def label(maker, tensor) = maker && [Adapters.name_of(maker), *maker.shape(tensor)].join(" ")

        def unpack(made, kind, root, makers, stream)
          made.map.with_index do |(buffer, label), index|
            name, *shape = label&.split
            own = route(kind, root, index)[1]
            maker = own ? makers&.at(own) : Adapters.maker_named(name)
            next buffer unless maker

            @engine.await_streams(stream) if stream
            adopt_copy(buffer, maker, label && shape.map(&:to_i))
          end
        end

        def adopt_copy(buffer, maker, shape)
          blank(maker, shape, buffer.size, buffer.dtype, buffer.device).tap do |tensor|
            Native.copy(tensor, buffer)
            buffer.free
          end
        end
      end
      private_constant :Results
    end
  end
end
