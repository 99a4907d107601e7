# frozen_string_literal: true

module Ignis
  module Collective
    class DataParallel
      # Gives the ranks that left a join early the model, optimizers and schedulers that went on without them.
      class CatchUp
        # +given+ are the optimizers that the program has named, if any. Those of +shards+ have stepped on every rank.
        def initialize(replicas, given, shards)
          @replicas = replicas
          @given = given
          @shards = shards
        end

        # A rank that has followed the others has used no gradient since.
        def run(root, has_followed, with_buffers)
          @shards.each(&:drop_mean)
          @replicas.local.first.gradients.compact.each { |gradient| gradient.detach.zero! } if has_followed
          @replicas.broadcast("join", root, &(with_buffers ? :parameters_and_buffers : :parameters))
          Optimizers.new(@replicas, "join", @given, @shards).tap(&:compare).copy(root)
        end
      end
      private_constant :CatchUp
    end
  end
end
