# frozen_string_literal: true

require_relative "replicas/buffer_group"
require_relative "replicas/checksum"
require_relative "replicas/differences"
require_relative "replicas/drift_check"
require_relative "replicas/replica"
require_relative "replicas/roll_call"
require_relative "replicas/slot"

module Ignis
  module Collective
    # All the ranks' copies of one model: this process's, and the calls that compare or copy them between ranks.
    class Replicas
      # Every call carries it, so that two models of one shape cannot be taken for each other. A newcomer's is nil until
      # hand_over.
      attr_accessor :number

      def initialize(communicator)
        @number = nil
        @lineage = communicator.__send__(:lineage)
      end

      def communicator = @lineage.communicator
      def guarded(&) = communicator.__send__(:guarded, &)

      # Runs several collectives as one. No other thread's come between, and if an interrupt does, the others hear.
      def as_one_call(&calls) = @lineage.exclusively { guarded { calls.call } }

      # Takes this process's models, and agrees with the others on a number for them. The block checks the other
      # arguments.
      def enroll(subject, model, root)
        agree_on_number(subject) do
          yield
          take(model, root)
        end
      end

      def take(model, root)
        @root = communicator.__send__(:check_rank, root)
        @by_local_id = @lineage.local_ids.zip(replicas_of(model)).to_h
      end

      def agree_on_number(subject)
        numbers = communicator.__send__(:gather_strings) do
          yield if block_given?
          [subject, @lineage.last_model.to_s]
        end
        @number = @lineage.last_model = numbers.map(&:to_i).max + 1
      end

      # Within a join, tells the ranks that have finished of the next call. Returns whether there is one.
      def announce(name, *arguments)
        @lineage.join&.announce(name, @number, *arguments)
        !@lineage.join.nil?
      end

      # One Replica a local rank.
      def local
        @lineage.local_ids.map do |id|
          @by_local_id[id] or raise CommunicatorError, "A local rank has returned. Make a new DataParallel."
        end
      end

      # The communicator may have shrunk.
      def root = @root < communicator.size ? @root : 0

      # Grows whenever the ranks or a local model's parameters are no longer the same ones.
      def changes = @lineage.changes + @by_local_id.sum { |_, replica| replica.changes }

      # A line from every rank. The block gives the name of the call, and a line for each local rank.
      def gather_lines
        texts = communicator.__send__(:gather_strings) do
          subject, lines = yield
          ["#{subject} of model #{@number}", lines.join("\n")]
        end
        texts.flat_map { |text| text.split("\n") }
      end

      # A JSON value from every rank. The block gives one for each local rank.
      def gather_values(subject)
        lines = gather_lines { [subject, yield.map { |value| JsonValue.dump(value) }] }
        lines.map { |line| JsonValue.load(line, false) }
      end

      # Raises in every process unless the tensors that the block picks have the same names, shapes and dtypes.
      def compare(subject, heading = "The ranks' models differ")
        outlines = gather_values(subject) { local.map { |replica| Differences.outline(yield replica) } }
        Differences.check(outlines, heading)
      end

      # Gives every rank the root's values of the tensors that the block picks.
      def broadcast(subject, root, &)
        compare(subject, &)
        own = guarded { local.map(&).map(&:values).transpose }
        dense = guarded { own.map { |same| same.map { |tensor| tensor.detach.contiguous } } }
        dense.each { |same| communicator.broadcast!(same, root:) }
        own.flatten(1).zip(dense.flatten(1)) do |tensor, received|
          Replica.overwrite(tensor, received) unless tensor.contiguous?
        end
      end

      # The same for one local rank. A failed call leaves its tensor undefined, so this receives each in spare memory
      # first. With +keeps_own+, this rank only takes part.
      def deliver(subject, root, keeps_own: false, &pick)
        compare(subject, &pick)
        pick.call(local.first).each_value do |tensor|
          next communicator.broadcast!(guarded { tensor.detach.contiguous }, root:) if communicator.rank == root

          received = communicator.broadcast!(guarded { tensor.detach.new_empty(tensor.shape) }, root:)
          Replica.overwrite(tensor, received) unless keeps_own
          received.set!
        end
      end

      # Broadcasts one BufferGroup of every replica, in a call for each dtype.
      def broadcast_buffer_group(index)
        groups = local.map { |replica| replica.buffer_groups[index] }
        senders, receivers = groups.partition.with_index { |_, place| communicator.local_ranks[place] == root }
        packs = guarded do
          senders.each(&:pack)
          groups.map(&:packs)
        end
        packs.transpose.each { |same| communicator.broadcast!(same, root:) }
        guarded { receivers.each(&:unpack) }
      end

      private

      def replicas_of(model)
        models = model.is_a?(Array) ? model : [model]
        devices = communicator.devices
        return models.zip(devices).map { |own, device| Replica.new(own, device) } if models.size == devices.size

        raise ArgumentError, "Expected #{devices.size} models, one a local rank, got #{models.size}"
      end
    end
    private_constant :Replicas
  end
end
