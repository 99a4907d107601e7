# frozen_string_literal: true

require_relative "checkpoint/folder"
require_relative "checkpoint/tensor_file"
require_relative "checkpoint/operation"
require_relative "checkpoint/save"
require_relative "checkpoint/load"

module Ignis
  module Collective
    # Saves a training run in a folder that all ranks share, and resumes it on any number of ranks. Every process makes
    # the same calls. With several local ranks, +model+ and +optimizer+ are Arrays of one each.
    #
    #   state = Checkpoint.load("run", comm, model:, optimizer:) || { "rows" => 0 }
    #   Checkpoint.save("run", comm, model:, optimizer:, state:)
    module Checkpoint
      class << self
        # Replaces the folder's checkpoint, which stays whole until the new one is. +state+ is a Hash of JSON values,
        # and rank 0's is kept. Returns nil.
        def save(path, communicator, model:, optimizer: nil, state: {})
          Save.new(path, communicator, model, optimizer).run(state)
          nil
        end

        # Fills the model and the optimizer, and returns the saved Hash. Returns nil if nothing has been saved yet.
        # Raises CheckpointError, before it changes any tensor, if the checkpoint is damaged or of another model.
        def load(path, communicator, model:, optimizer: nil) = Load.new(path, communicator, model, optimizer).run

        # The tensors of any safetensors file, such as a pretrained model's, by name and on the host.
        def read(path)
          TrapSafe.load_library("torch")
          TensorFile.new(File.path(path)).tensors
        end
      end
    end
  end
end
