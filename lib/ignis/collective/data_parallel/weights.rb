# frozen_string_literal: true

module Ignis
  module Collective
    class DataParallel
      # How much each rank's gradients count in one step. They are Rationals, so that equal ones change no bit.
      class Weights
        attr_reader :mean

        def initialize(by_rank)
          @by_rank = by_rank
          @mean = by_rank.sum / by_rank.size
        end

        # What a rank's gradients are multiplied by, to make the plain mean over ranks the weighted one.
        def factor(rank) = mean.zero? ? 0 : @by_rank[rank] / mean
        def factors = Array.new(@by_rank.size) { |rank| factor(rank) }

        # A rank without rows may have NaN for gradients.
        def apply(gradients, rank)
          factor = factor(rank)
          gradients.each { |gradient| factor.zero? ? gradient.data.zero! : gradient.data.mul!(factor.to_f) }
        end
      end
      private_constant :Weights
    end
  end
end
