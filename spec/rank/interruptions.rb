# frozen_string_literal: true

# Takes steps with the values 1, 10 and 100, once for every C method that returns within the block. Rank 0's second step is
# interrupted there, unless the method is one of +except+. Both ranks go on wherever the manual lets them, and +result+ says
# what each step gave.
def steps_with_every_interruption(except:, result:, prepare: proc { _1 }, &call)
  step = lambda do |value, at|
    input = prepare.call(value)
    returns = 0
    trace = TracePoint.new(:c_return) { |point| raise(@has_hit = IOError.new) if !except.include?(point.method_id) && (returns += 1) == at }
    result.call(trace.enable(target_thread: Thread.current) { call.call(input) })
  rescue IOError, C::MismatchError
    step.call(value, 0) if comm.ready?
  rescue C::PeerLostError
    nil
  end
  (1..).lazy.map { |at| three_steps { |value| step.call(value, rank.zero? && value == 10 ? at : 0) } }.take_while(&:itself).to_a
end

# Nil unless one was interrupted.
def three_steps
  @has_hit = nil
  results = [1, 10, 100].map { yield _1 if comm.ready? }
  @comm = comm.shrink
  results if comm.broadcast_object(!@has_hit.nil?)
end
