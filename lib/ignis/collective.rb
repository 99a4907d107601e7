# frozen_string_literal: true

require_relative "collective/version"
require_relative "collective/errors"
require_relative "collective/blockless"
require_relative "collective/clock"
require_relative "collective/trap_safe"
require_relative "collective/fiber_races"
require_relative "collective/device_names"

# A precompiled gem has an extension for each Ruby. RubyGems may install one that it has built apart from lib/.
extensions = ["#{RUBY_VERSION[/\d+\.\d+/]}/", ""].map { |folder| "#{__dir__}/collective/#{folder}ignis_collective.so" }
require extensions.find { |path| File.exist?(path) } || "ignis/collective/ignis_collective"

require_relative "collective/adapters"
require_relative "collective/gradient_guard"
require_relative "collective/tensor"
require_relative "collective/buffer"
require_relative "collective/stream"
require_relative "collective/graph"
require_relative "collective/topology"
require_relative "collective/device_manager"
require_relative "collective/work"
require_relative "collective/plan"
require_relative "collective/communicator"
require_relative "collective/distributed_env"
require_relative "collective/distributed_buffer"
require_relative "collective/replicas"
require_relative "collective/data_parallel"
require_relative "collective/torch_gem"
require_relative "collective/optimizer_state"
require_relative "collective/sharded_optimizer"
require_relative "collective/checkpoint"
require_relative "collective/autograd"
require_relative "collective/sync_batch_norm"
require_relative "collective/sampler"
require_relative "collective/spawn"
require_relative "collective/health_monitor"
require_relative "collective/communicator_healer"
# Not autoloaded: every communicator has a selector, and a program may first drop the right to read these files.
require_relative "collective/original/transport"
require_relative "collective/original/transport_selector"

module Ignis
  # Moves and reduces tensors between ranks on GPUs or in host memory. Start with {Communicator}.
  module Collective
    private_constant :Native

    # A Communicator needs none of these classes of the original gem, so each loads when a program first names it.
    autoload :Algorithms, "#{__dir__}/collective/original/algorithms"
    autoload :ArrayOps, "#{__dir__}/collective/original/array_ops"
    autoload :NvArrayAdapter, "#{__dir__}/collective/original/nv_array_adapter"

    REDUCTION_OPS = Communicator::REDUCTION_OPS
    # The dtypes that take every op.
    DTYPES = Native::ELEMENT_SIZES.keys.grep_v(/complex|bool/).freeze
    ALGORITHMS = Native::ALGORITHMS.freeze

    # At exit, finalizers run after every +at_exit+ block and before Ruby frees the tensors that calls may be using.
    ObjectSpace.define_finalizer(Native, proc { Native.halt })

    class << self
      # The GPUs that this process can use: 0 without a driver. With one, this starts CUDA, after which a
      # forked child cannot use a GPU. Raises DeviceError if the driver fails.
      def gpu_count = Native.gpu_count

      # Forks +count+ processes of one rank each, and runs the block with each one's Communicator. Returns their values
      # in order, or raises the first error. The keywords are those of Communicator.from_env.
      #
      #   spawn(4, device: :cpu) { |comm| comm.all_reduce_value(comm.rank) } # => [6, 6, 6, 6]
      def spawn(count, device: nil, timeout: 300, reproducible: false, &block)
        raise ArgumentError, "spawn needs a block for the ranks to run" unless block

        Spawn.new(count, { device:, timeout:, reproducible: }).run(&block)
      end

      # Makes the instances of a class, and of its subclasses, tensors. The class may be given by name, and need not be
      # loaded. docs/adapters.md says what +adapter+ answers.
      def register_adapter(tensor_class, adapter) = Adapters.register(tensor_class, adapter)

      # The bytes that Buffers and scratch occupy on a device (+:used+), and the bytes that its pool has
      # taken from the system (+:reserved+).
      def memory_usage(device = :cpu)
        used, reserved = Native.memory_usage(device)
        { used:, reserved: }
      end

      # Gives the memory that the pools keep for reuse back to the system.
      def release_memory = Native.release_memory
    end
  end
end

# RBS's runtime checker renames a module's methods at its `end`, and cannot do so beneath these wrappers.
Ignis::Collective.const_get(:Blockless).cover(Ignis::Collective)
