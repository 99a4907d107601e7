# frozen_string_literal: true

require "benchmark"

# How the scripts that run in each rank time a call.
module Timing
  # The microseconds of one call. The block makes that many, after +meeting+ has been called. It is the median of seven
  # such batches, which follow one that warms up.
  def self.microseconds(calls, meeting: -> {}, &batch)
    seconds = Array.new(8) { meeting.call.then { Benchmark.realtime(&batch) } }
    seconds.drop(1).sort[3] / calls * 1e6
  end
end
