# frozen_string_literal: true

module Ignis
  module Collective
    module Checkpoint
      # What saving and loading share: the arguments, and stages that all processes finish or fail together.
      class Operation
        UNSHARED = "A checkpoint needs a folder that all hosts share, such as one on NFS. Without one, copy the " \
                   "folder to every host to load it. To save, give a plain optimizer and a communicator of one " \
                   "host, as from split."

        def initialize(path, communicator, model, optimizer)
          Communicator.__send__(:check_instance, communicator)
          @replicas = Replicas.new(communicator)
          @path = path
          @model = model
          @optimizer = optimizer
        end

        private

        def communicator = @replicas.communicator

        # Meets the others, within the communicator's timeout. The block checks more arguments.
        def start
          @replicas.enroll("#{subject}#{" with an optimizer" if @optimizer}", @model, 0) do
            %w[fileutils zlib].each { |name| TrapSafe.load_library(name) }
            @folder = Folder.new(@path)
            yield if block_given?
          end
          @replicas.compare(subject) do |replica|
            @states ||= optimizer_states
            replica.persistent
          end
        end

        def optimizer_states
          return [] unless @optimizer

          optimizers = [@optimizer].flatten
          if optimizers.size != communicator.devices.size
            raise ArgumentError, "Expected one optimizer a local rank, got #{optimizers.size}. Save each further one " \
                                 "in a folder of its own."
          end

          optimizers.zip(@replicas.local).map { |own, replica| OptimizerState.new(own, replica.parameters) }
        end

        # Runs the block for as long as the disk takes, and returns each process's JSON value of it.
        def stage
          own = communicator.__send__(:await_all, subject, CheckpointError) do
            yield
          rescue SystemCallError, IOError => e
            raise CheckpointError, "#{subject} at #{@folder.path} has failed: #{e.message}"
          end
          communicator.all_gather_object(own)
        end

        def first? = communicator.rank.zero?
        def outline(named) = Replicas::Differences.outline(named)

        # Those of Torch's generators that this process draws from.
        def generator_devices = [:cpu, *communicator.gpu_ids.uniq].map { |device| Adapters::Torch.name_of(device) }
      end
      private_constant :Operation
    end
  end
end
