# frozen_string_literal: true

require_relative "helpers"

# Where the specs of training run: on the host, on a shared GPU in its three modes, on two, and between nodes.
TRAINING_MODES = [*Helpers::MODES.values_at(0, 2, 3, 4, 5), Helpers::HOST_MODES[1]].freeze
