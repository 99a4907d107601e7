# frozen_string_literal: true

module Ignis
  module Collective
    module Adapters
      # Torch.rb's tensors. They are always produced on the default stream.
      class Torch
        DTYPES = %i[float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 complex128 complex64 complex32 bool]
                 .to_h { |dtype| [dtype, Native::ELEMENT_SIZES.fetch(dtype)] }.freeze
        LARGEST_STORAGE = 2**44
        OTHER_DRIVER = "The Torch::Tensor is on a GPU that this gem's driver does not know. Require torch before the " \
                       "first use of a GPU, so that both have one HIP library, and see `ignis-collective info`."

        # What Torch calls one of this gem's devices.
        def self.name_of(device) = device == :cpu ? "cpu" : "cuda:#{device}"

        # Torch.rb takes float16 only in a conversion. +device+ is Torch's.
        def self.empty(shape, dtype, device) = ::Torch.empty([0], device:).to(dtype:).new_empty(shape)

        # Advances the version count by which autograd notices that a tensor has changed since it was saved. Torch.rb
        # has no call for that, but every in-place operation does it, and this one changes nothing and launches no
        # kernel. A detached tensor shares the count, and adds no step to the graph.
        def self.mark_written(tensor) = (tensor.requires_grad? ? tensor.detach : tensor).transpose!(0, 0)

        # A Parameter's own <tt>grad = nil</tt> crashes.
        def self.drop_gradient(tensor) = ::Torch::Tensor.instance_method(:grad=).bind_call(tensor, nil)

        def memory(tensor, _access)
          @guard ||= guard
          dtype = tensor.dtype
          element = DTYPES[dtype] || refuse("of #{dtype}", "dequantize")
          check_layout(tensor, dtype)
          { address: tensor._data_ptr, nbytes: tensor.numel * element, dtype:, device: host_of(tensor) }
        rescue ::Torch::Error => e
          refuse("#{tensor.layout}, not dense", "to_dense") unless tensor.layout == :strided
          raise ArgumentError, "The Torch::Tensor has no plain memory: #{e.message}"
        end

        def written(tensor)
          return tensor.transpose!(0, 0) unless tensor.requires_grad?

          Torch.mark_written(tensor)
          GradientGuard.add(tensor)
        end

        def shape(tensor) = tensor.shape

        def empty(shape, dtype, device)
          Torch.empty(shape, dtype, Torch.name_of(device)) if DTYPES.key?(dtype)
        end

        private

        # Resizing any view may move the whole storage, while +set!+ only makes one tensor let go of it.
        def guard
          ::Torch::Tensor.prepend(Guard.new(%i[resize! resize_as!]) { |tensor| storage_of(tensor) },
                                  Guard.new(%i[set!]) { |tensor| memory(tensor, :read) })
        end

        # Torch.rb does not tell a storage's size, but it refuses a view that reaches beyond it.
        def storage_of(tensor)
          count = (0..LARGEST_STORAGE).bsearch { |index| element_address(tensor, index).nil? }
          { address: element_address(tensor, 0) || 0, nbytes: count * tensor.element_size }
        end

        def element_address(tensor, index)
          tensor.detach.as_strided([1], [1], index)._data_ptr
        rescue ::Torch::Error
          nil
        end

        # A lazy conjugate or negation has other numbers in memory than it shows.
        def check_layout(tensor, dtype)
          unless tensor.contiguous?
            refuse(tensor.sparse? ? "sparse" : "not contiguous", tensor.sparse? ? "to_dense" : "contiguous")
          end
          refuse("a lazy conjugate", "resolve_conj") if dtype.start_with?("complex") && tensor.conj?
          refuse("a lazy negation", "resolve_neg") if tensor.neg?
        end

        # The driver knows which GPU. A Torch that is built for ROCm calls AMD's "cuda" too.
        def host_of(tensor)
          return check_driver(tensor) if tensor.cuda?

          (device = tensor.device.to_s).start_with?("cpu") ? :cpu : refuse("on #{device}", "cpu")
        end

        # A driver other than Torch's might take its GPU memory for the host's. One tensor settles that.
        def check_driver(tensor)
          return if @shares_driver || tensor.numel.zero?

          @shares_driver = Native.gpu_memory?(tensor._data_ptr)
          raise DeviceError, OTHER_DRIVER unless @shares_driver
        end

        def refuse(fault, cure)
          raise ArgumentError, "The Torch::Tensor is #{fault}. Pass tensor.#{cure}, which is a copy."
        end
      end
    end
  end
end
