# frozen_string_literal: true

module Ignis
  module Collective
    # The parent of this gem's errors. Bad arguments raise ArgumentError or FrozenError instead.
    class Error < StandardError; end

    # The communicator is not initialized, has failed, or belongs to the parent of a forked child.
    class CommunicatorError < Error; end

    # Processes disagree on a call, or one of them refused it.
    class MismatchError < CommunicatorError; end

    # For errors that are about certain ranks.
    module NamesRanks
      attr_reader :ranks

      def initialize(message = nil, ranks: [])
        super(message)
        @ranks = ranks.dup.freeze
      end
    end
    private_constant :NamesRanks

    # A process died or left. +ranks+ are its ranks.
    class PeerLostError < CommunicatorError
      include NamesRanks
    end

    # A call ran out of time. +ranks+ are those that never arrived.
    class TimeoutError < CommunicatorError
      include NamesRanks
    end

    # The driver failed, or a device is out of memory.
    class DeviceError < Error; end

    # A link between two ranks failed.
    class TransportError < Error; end

    # A topology cannot be read, or lacks a GPU.
    class TopologyError < Error; end

    # A call cannot be part of a CUDA graph, or would spoil the capture of one.
    class CaptureError < Error; end

    # A communicator cannot be rebuilt.
    class HealingError < Error; end

    # A checkpoint cannot be written, is damaged, or is not of this model.
    class CheckpointError < Error; end

    # A plan is not right.
    class PlanError < Error; end
  end
end
