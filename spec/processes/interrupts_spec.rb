# frozen_string_literal: true

RSpec.describe "An exception from elsewhere in the middle of a call" do
  # Rank 0's second call is interrupted as the n-th C method within it returns, for every n. Both ranks go on wherever
  # the manual lets them.
  def sums_with_every_interruption(call)
    crew_of(2).run(<<~RUBY)
      def interrupted(at, &)
        trace = TracePoint.new(:c_return) { raise(@has_hit = IOError.new) if _1.method_id != :#{call[/\.(\w+)/, 1]} && (at -= 1).zero? }
        trace.enable(target_thread: Thread.current, &)
      end
      def step(value, at)
        tensor = buffer([value])
        result = interrupted(at) { #{call} }
        result.is_a?(Numeric) ? result : values([result]).flatten.sum
      rescue IOError, C::MismatchError
        step(value, 0) if comm.ready?
      rescue C::PeerLostError
        nil
      end
      (1..).lazy.map do |at|
        @has_hit = nil
        sums = [1, 10, 100].map { |value| step(value, rank.zero? && value == 10 ? at : 0) if comm.ready? }
        @comm = comm.shrink
        sums if comm.broadcast_object(!@has_hit.nil?)
      end.take_while(&:itself).to_a
    RUBY
  end

  it "fails the communicator if the call has ended while another thread had the GVL" do
    crew = crew_of(2).tap { _1.run("roll_call") }
    crew.run("trap('USR1') { @may_go = true }; nil", on: [1])
    crew.start("sleep 0.001 until @may_go; roll_call", on: [1])
    crew.start(<<~RUBY, on: [0])
      usleep = Fiddle::Function.new(Fiddle::Handle::DEFAULT["usleep"], [Fiddle::TYPE_INT], Fiddle::TYPE_INT, need_gvl: true)
      Thread.new(Thread.current) do |main|
        Thread.pass until main.stop?
        Process.kill("USR1", #{crew.pids[1]})
        usleep.call(50_000)
        main.raise IOError
      end
      [outcome { roll_call }.name, comm.ready?]
    RUBY
    expect(crew.outcomes).to eq([["IOError", false], 3])
  end

  ["comm.all_reduce_value(value)", "comm.all_reduce(tensor, scale: 1)", "comm.all_gather(tensor)"].each do |call|
    it "never pairs #{call} with a later call" do
      sums = sums_with_every_interruption(call).flatten(1)
      expect(sums).to all(match([2, eq(20).or(be_nil), eq(200).or(be_nil)]))
      expect(sums).to include([2, 20, 200], [2, nil, nil])
    end
  end
end
