# frozen_string_literal: true

module Ignis
  module Collective
    class DataParallel
      # Parameters of one dtype whose gradients are averaged in one call during +backward+. That call only reads them,
      # so its means can be dropped if they have changed since. The gradients stay the program's own tensors.
      class Bucket
        # A bucket takes this share of the model, within these bytes.
        SHARE = 12
        BYTES = ((1 << 20)..(25 << 20))
        # How far the ranks' mean weight may move in one step before floats could overflow or lose bits.
        CORRECTIONS = (Rational(1, 8)..8)

        # Tells a parameter's bucket that the program has got hold of its gradient, and so may change it.
        module Watched
          def grad
            return super unless @ignis_bucket

            @ignis_bucket.touch
            super&.tap { |gradient| gradient.instance_variable_set(:@ignis_is_watched, true) }
          end

          def grad=(gradient)
            @ignis_bucket&.touch
            super
          end
        end

        # Prepended to Torch::Tensor. Torch counts no write through +data+, so one that the program keeps of a gradient
        # could change that unseen.
        module CountedWrites
          def data = @ignis_is_watched ? detach : super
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

        # Those that the last call has read, each of which may be nil.
        attr_reader :gradients

        def initialize(parameters)
          @parameters = parameters
          @dtype = parameters.values.first.dtype
          @device = parameters.values.first.device
          @is_on_gpu = parameters.values.first.cuda?
          @gradients = []
          @is_touched = false
          ::Torch::Tensor.prepend(CountedWrites)
          parameters.each_value { |one| one.extend(Watched).instance_variable_set(:@ignis_bucket, self) }
        end

        def touch = @is_touched = true
        def touched? = @is_touched

        # Starts to average the gradients, each times +factor+, and returns the Work. +wire+ is the dtype in which
        # float32 travels.
        def start(communicator, factor, wire)
          dtype = dtype_on(wire)
          @means = nil unless @means&.first&.dtype == dtype
          @means ||= @parameters.values.map { |one| Adapters::Torch.empty(one.shape, dtype, @device) }
          sources = read_gradients.zip(@means).map do |gradient, mean|
            ready?(gradient, factor, dtype) ? gradient : stage(gradient, factor, mean)
          end
          communicator.all_reduce_many(sources, op: :avg, into: @means, async: true)
        end

        # Whether a mean that was made with weights off by that factor is as good. float16 has no range to spare.
        def correctable?(correction) = correction == 1 || (@dtype != :float16 && CORRECTIONS.cover?(correction))

        # Takes the means, once their call has ended, times +correction+. The parameters of +names+ have a gradient on
        # some rank, and by now a plain one on this.
        def finish(correction, names)
          @parameters.zip(@means) do |(name, parameter), mean|
            next unless names.include?(name)

            gradient = parameter.grad.detach
            gradient.copy!(mean) unless swap(gradient, mean)
            gradient.mul!(correction.to_f) unless correction == 1
          end
        end

        # The tensors that hold this rank's part of the mean.
        def means = @parameters.values.filter_map(&:grad)

        private

        def dtype_on(wire) = (wire if @dtype == :float32) || @dtype

        def read_gradients
          @gradients = @parameters.map do |name, parameter|
            parameter.grad&.tap { |gradient| Replicas::Slot.check(name, parameter, gradient) }
          end
          @is_touched = false
          @gradients
        end

        # Whether a call can read the gradient as it is.
        def ready?(gradient, factor, dtype)
          return false unless factor == 1 && gradient&.dtype == dtype && gradient.contiguous?

          gradient.cuda? == @is_on_gpu && !(gradient.requires_grad? || gradient.conj? || gradient.neg?)
        end

        # A rank without rows may have NaN for gradients.
        def stage(gradient, factor, target)
          return target.zero! if gradient.nil? || factor.zero?

          target.copy!(gradient.detach)
          factor == 1 ? target : target.mul!(factor.to_f)
        end

        # To exchange memory spares a copy, and every view of the gradient follows. Another call may be reading it.
        def swap(gradient, mean)
          !Native.on_loan?(gradient._data_ptr, gradient.numel * gradient.element_size) &&
            TorchHooks.swap_memory(gradient, mean)
        end
      end
      private_constant :Bucket
    end
  end
end
