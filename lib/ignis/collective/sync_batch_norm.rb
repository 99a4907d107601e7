# frozen_string_literal: true

module Ignis
  module Collective
    # Has BatchNorm layers train on the statistics of all ranks' rows together. It needs the gem ignis-collective-torch.
    #
    #   SyncBatchNorm.convert(model, comm)
    class SyncBatchNorm
      private_class_method :new

      # Changes the model's BatchNorm layers in place, so that their parameters stay the same objects. Returns it.
      def self.convert(model, communicator)
        Communicator.__send__(:check_instance, communicator)
        communicator.__send__(:check_one_local_rank, "SyncBatchNorm")
        hooks = TorchGem.hooks("SyncBatchNorm")
        raise ArgumentError, "Expected a Torch::NN::Module, got #{model.class}" unless model.is_a?(::Torch::NN::Module)

        layers = model.modules.grep(::Torch::NN::BatchNorm).grep_v(::Torch::NN::InstanceNorm)
        layers.each { |layer| new(layer, communicator.__send__(:lineage), hooks) }
        model
      end

      def initialize(layer, lineage, hooks)
        @layer = layer
        @lineage = lineage
        @hooks = hooks
        normalizer = method(:normalize)
        layer.define_singleton_method(:forward) { |input| training ? normalizer.call(input) : super(input) }
      end

      private

      def setting(name) = @layer.instance_variable_get(:"@#{name}")

      def normalize(input)
        @layer.__send__(:_check_input_dim, input)
        wide = input.element_size < 4 ? input.float : input
        count, mean, variance = statistics(wide)
        track(count, mean.detach, variance.detach) if setting(:track_running_stats)
        rescale(wide, mean, variance).to(dtype: input.dtype)
      end

      def rescale(input, mean, variance)
        by_channel = ->(values) { values.to(dtype: input.dtype).view([1, -1] + ([1] * (input.dim - 2))) }
        centered = input - by_channel.call(mean)
        scale = (variance + setting(:eps)).rsqrt
        return centered * by_channel.call(scale) unless setting(:affine)

        (centered * by_channel.call(scale * setting(:weight))) + by_channel.call(setting(:bias))
      end

      # The values a channel on all ranks, and each channel's mean and variance in float64.
      def statistics(input)
        channels = input.size(1)
        sums = shared(own_sums(input))
        count = sums[-1].item
        raise ArgumentError, "Expected more than 1 value a channel on all ranks together when training" if count < 2

        mean = sums.narrow(0, 0, channels) / count
        [count, mean, ((sums.narrow(0, channels, channels) / count) - (mean * mean)).clamp_min(0)]
      end

      # Each channel's sum, each one's sum of squares, and the count. Squares in the input's dtype would lose the
      # variance of values that are far from zero.
      def own_sums(input)
        dims = (0...input.dim).to_a - [1]
        count = input.numel / input.size(1)
        mean = (count.zero? ? input.sum(dims, keepdim: true) : input.mean(dims, keepdim: true)).detach
        centered = input - mean
        shift, first, second = [mean, centered.sum(dims), (centered * centered).sum(dims)].map { _1.flatten.double }
        sum = first + (shift * count)
        ::Torch.cat([sum, second + (shift * (first + sum)), shift.new_full([1], count)])
      end

      # A block would keep +total+ alive, and with it the step that holds the block.
      def shared(own)
        total = sum_over_ranks(own.detach.clone)
        own.requires_grad? ? @hooks.attach(own, total, &method(:shared_gradient)) : total
      end

      # The ranks' losses count by DataParallel's weights, and it will multiply this rank's gradients by its own.
      def shared_gradient(gradient)
        weight = DataParallel.__send__(:weight_of, @layer).to_f
        total = sum_over_ranks(weight.zero? ? ::Torch.zeros_like(gradient) : gradient * weight)
        weight.zero? ? total.zero! : total.div!(weight)
      end

      def sum_over_ranks(values)
        @lineage.join&.announce("sum", values.numel)
        @lineage.communicator.all_reduce(values)
      end

      def track(count, mean, variance)
        batches = setting(:num_batches_tracked).data.add!(1)
        momentum = setting(:momentum) || (1.0 / batches.item)
        { running_mean: mean, running_var: variance * (count / (count - 1)) }.each do |name, values|
          setting(name).data.mul!(1 - momentum).add!(values, alpha: momentum)
        end
      end
    end
  end
end
