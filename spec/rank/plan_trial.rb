# frozen_string_literal: true

require_relative "trial"
require_relative "../support/gallery"

# A Trial whose algorithm is a plan of the Gallery.
class PlanTrial < Trial
  COLLECTIVES = { all_reduce_many: :all_reduce, all_gather_into: :all_gather, all_to_all_into: :all_to_all }.freeze

  def initialize(...)
    super
    @call = [*Gallery::COLLECTIVES, *COLLECTIVES.keys, :all_reduce].sample(random: @random)
    @algorithm = Gallery.plans(COLLECTIVES.fetch(@call, @call), @comm.size).sample(random: @random)
  end

  def by(plan)
    @call = [plan.collective, *COLLECTIVES.key(plan.collective)].sample(random: @random)
    @algorithm = plan
    self
  end
end
