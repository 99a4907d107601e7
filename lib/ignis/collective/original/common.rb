# frozen_string_literal: true

module Ignis
  module Collective
    # What the original gem's lower classes share. They take pointers and sizes, and run on a communicator whose ranks
    # are wherever that memory is.
    module Common
      # How many communicators are kept. Each holds the scratch of its last calls.
      KEPT = 8
      @lock = Thread::Mutex.new
      @communicators = {}

      class << self
        def communicator(tensors)
          key = [Process.pid, devices(tensors)]
          TrapSafe.synchronize(@lock, "algorithm") do
            known = @communicators.delete(key)
            @communicators.shift if @communicators.size >= KEPT
            @communicators[key] = known&.ready? ? known : Communicator.open(**ranks_on(key.last))
          end
        end

        # An empty tensor may have a null pointer, which seems to be on the host. It goes with the others.
        def devices(tensors)
          gpu = tensors.map(&:device).find { |device| device != :cpu }
          tensors.map { |tensor| (gpu if tensor.nbytes.zero? && tensor.device == :cpu) || tensor.device }
        end

        # A Buffer on each pointer. +sizes+ are in bytes: one each, or one for all.
        def views(pointers, sizes, dtype, count)
          element_size(dtype)
          sizes = Array.new(count, sizes) unless sizes.is_a?(Array)
          { "buffers" => pointers, "sizes" => sizes }.each do |name, list|
            next if list.is_a?(Array) && list.size == count

            raise ArgumentError, "Expected #{count} #{name}, got #{list.is_a?(Array) ? list.size : list.class}"
          end
          pointers.zip(sizes).map { |pointer, nbytes| view(pointer, nbytes, dtype) }
        end

        # Without a +dtype+, a tensor keeps its own.
        def view(pointer, nbytes, dtype = :uint8) = Native.borrow(pointer, dtype, natural(nbytes, "A size"), nil)

        # The keywords of a call. Only +:auto+ has an exact integer mean.
        def reducing(algorithm, dtype, op, streams)
          { op:, algorithm: op == :avg && dtype.match?(/int/) ? :auto : algorithm, stream: stream(streams) }
        end

        def stream(streams) = (streams unless streams.is_a?(Array) && streams.none?)

        # How many bytes apart two Buffers start.
        def distance(one, other) = (Native.address_of(one) - Native.address_of(other)).abs

        def copy(target, source, stream)
          return if target.nbytes.zero? || (target.device == source.device && distance(target, source).zero?)

          if [target, source].one? { |tensor| tensor.device == :cpu }
            on_gpu = communicator([target, source].reject { |tensor| tensor.device == :cpu })
            on_gpu.barrier(stream:)
            return Native.copy(target, source)
          end
          communicator([source, target]).send_recv(source, src_rank: 0, dst_buffer: target, dst_rank: 1, stream:)
        end

        def ids(ids)
          copy = GpuIds.shape(ids)
          raise ArgumentError, "gpu_ids cannot be empty" if copy.empty?
          return copy if copy.size <= Native::MAX_RANKS

          raise ArgumentError, "Expected up to #{Native::MAX_RANKS} GPUs, got #{copy.size}"
        end

        def rank(rank, count)
          return rank if rank.is_a?(Integer) && rank.between?(0, count - 1)

          raise ArgumentError, "Invalid GPU index: #{rank.inspect}. Valid: 0-#{count - 1}"
        end

        def natural(number, what, least = 0)
          return number if number.is_a?(Integer) && number >= least

          raise ArgumentError, "#{what} must be an Integer of at least #{least}, got #{number.inspect}"
        end

        def elements(nbytes, each)
          count, rest = natural(nbytes, "A size").divmod(natural(each, "An element's size", 1))
          rest.zero? ? count : raise(ArgumentError, "#{nbytes} bytes are not a whole number of elements of #{each}")
        end

        def element_size(dtype)
          Native::ELEMENT_SIZES.fetch(dtype) do
            raise ArgumentError, "Invalid dtype: #{dtype.inspect}. Valid: #{Native::ELEMENT_SIZES.keys}"
          end
        end

        # For each tree of an algorithm, each rank's parent, children and depth.
        def trees(algorithm, size, root)
          Native.tree_parents(algorithm, size, root).map do |parents|
            parents = parents.map.with_index { |parent, rank| parent unless rank == root }
            parents.map.with_index do |parent, rank|
              depth = Enumerator.produce(rank) { |below| parents[below] }.find_index(root)
              { parent:, children: parents.each_index.select { |child| parents[child] == rank }, depth: }
            end
          end
        end

        private

        def ranks_on(devices)
          return { host_ranks: devices.size } if devices.all?(:cpu)
          return { gpu_ids: devices } if devices.none?(:cpu)

          raise ArgumentError, "The buffers must all be on GPUs or all on the host, but are on #{devices}"
        end
      end
    end
    private_constant :Common
  end
end
