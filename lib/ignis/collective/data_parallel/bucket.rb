# frozen_string_literal: true

module Ignis
  module Collective
    class DataParallel
      # Parameters of one dtype whose gradients are views of one flat tensor, which is averaged in one call. An
      # asynchronous call only reads it, so it can be made early, and made again if the gradients have changed since.
      class Bucket
        # Each parameter starts at a multiple of this many elements, which keeps Torch's kernels aligned.
        ALIGNMENT = 64
        # A bucket takes this share of the model, within these bytes.
        SHARE = 12
        BYTES = ((1 << 20)..(25 << 20))

        # Tells a parameter's bucket that the program has got hold of its gradient, and so may change it.
        module Watched
          def grad
            @ignis_bucket&.touch
            super
          end
        end

        # Splits +named+ parameters into Hashes for buckets, in about the order in which +backward+ reaches them.
        def self.partition(named)
          bytes = ->(parameter) { parameter.numel * parameter.element_size }
          limit = (named.values.sum(&bytes) / SHARE).clamp(BYTES)
          named.to_a.reverse.group_by { |_, one| [one.dtype, one.requires_grad?] }.values.flat_map do |pairs|
            filled = 0
            is_first = ->((_, one)) { (filled += bytes.call(one)) > limit && (filled = bytes.call(one)) }
            pairs.slice_before(&is_first).map(&:to_h)
          end
        end

        # For parameters that a new DataParallel takes over.
        def self.release(parameters) = parameters.grep(Watched).each { _1.instance_variable_set(:@ignis_bucket, nil) }

        # By name.
        attr_reader :parameters

        # All gradients, once any parameter has had one.
        attr_reader :flat

        def initialize(parameters)
          @parameters = parameters
          @count = 0
          @offsets = parameters.values.map { |one| @count.tap { @count += one.numel + (-one.numel % ALIGNMENT) } }
          @is_touched = false
          parameters.each_value { |one| one.extend(Watched).instance_variable_set(:@ignis_bucket, self) }
        end

        def touch = @is_touched = true
        def touched? = @is_touched

        # Starts to average the gradients, each times +factor+. +wire+ is the dtype in which float32 travels.
        def start(communicator, factor, wire, async:)
          gather_gradients
          @is_touched = false
          @is_early = async
          wire = @flat.dtype unless wire && @flat.dtype == :float32
          @is_staged = factor != 1 || wire != @flat.dtype
          stage(factor, wire) if @is_staged
          average(communicator, async)
        end

        # Takes the mean, once its call has ended, times +correction+. The parameters of +names+ have a gradient on
        # some rank.
        def finish(correction, names)
          take_staged if @is_staged || @is_early
          @flat.mul!(correction.to_f) unless correction == 1
          @parameters.zip(@views) { |(name, one), view| one.grad = view if names.include?(name) && !one.grad }
        end

        # The tensors that hold this rank's part of the mean.
        def means = @parameters.values.filter_map(&:grad)

        private

        def average(communicator, async)
          return communicator.all_reduce(@staging, op: :avg, async:) if @is_staged

          communicator.all_reduce(@flat, op: :avg, into: (staging(@flat.dtype) if async), async:)
        end

        # To trade memory spares a copy, and every view of a gradient follows. Another call may be reading the old one.
        def take_staged
          may_trade = @is_early && !Native.on_loan?(@flat._data_ptr, @count * @flat.element_size)
          @flat.copy!(@staging) unless may_trade && TorchHooks.swap_memory(@flat, @staging)
        end

        def blank = @parameters.values.first.detach.new_zeros([@count])

        # Torch refuses +detach!+, as in +zero_grad+, on a tensor that it knows to be a view.
        def views_of(flat)
          @parameters.values.zip(@offsets).map do |one, offset|
            flat.narrow(0, offset, one.numel).view(one.shape).detach
          end
        end

        # Moves in the gradients that autograd or the program has put elsewhere.
        def gather_gradients
          @views ||= views_of(@flat = blank)
          @parameters.zip(@views) do |(name, parameter), view|
            gradient = parameter.grad
            next if gradient.nil? || same?(gradient, view)

            Replicas::Slot.check(name, parameter, gradient)
            parameter.grad = view.copy!(gradient.detach).detach
          end
        end

        def same?(gradient, view)
          gradient.contiguous? && gradient._data_ptr == view._data_ptr && gradient.numel == view.numel
        end

        def staging(dtype)
          @staging = Adapters::Torch.empty([@count], dtype, @flat.device) unless @staging&.dtype == dtype
          @staging
        end

        # A rank without rows may have NaN for gradients.
        def stage(factor, wire)
          return staging(wire).zero! if factor.zero?

          staging(wire).copy!(@flat)
          @staging.mul!(factor.to_f) unless factor == 1
        end
      end
      private_constant :Bucket
    end
  end
end
