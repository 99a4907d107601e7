# frozen_string_literal: true

RSpec.describe "An exception from elsewhere in the middle of a call" do
  def sums_with_every_interruption(call)
    crew_of(2).run(<<~RUBY)
      # Its adapter runs after the call has ended, as Torch's does.
      Box = Struct.new(:contents)
      C.register_adapter(Box, Class.new { def memory(box, _) = box.contents; def written(box) = box.hash }.new)
      sum = ->(result) { result.is_a?(Numeric) ? result : values([result]).flatten.sum }
      steps_with_every_interruption(except: [:#{call[/\.(\w+)/, 1]}], prepare: -> { [_1, buffer([_1])] }, result: sum) { |value, tensor| #{call} }
    RUBY
  end

  it "fails the communicator if the call has ended while another thread had the GVL" do
    crew = crew_of(2).tap { _1.run("roll_call") }
    crew.run("trap('USR1') { @may_go = true }; nil", on: [1])
    crew.start("sleep 0.001 until @may_go; roll_call", on: [1])
    # The thread keeps the GVL until the process is sent its next code. Its priority lengthens its time slice.
    crew.start(<<~RUBY, on: [0])
      poll = Fiddle::Function.new(Fiddle::Handle::DEFAULT["poll"], [Fiddle::TYPE_VOIDP, Fiddle::TYPE_LONG, Fiddle::TYPE_INT], Fiddle::TYPE_INT, need_gvl: true)
      once_waiting do
        Thread.current.priority = 3
        Process.kill("USR1", #{crew.pids[1]})
        poll.call([LINE.fileno, IO::READABLE, 0].pack("iss"), 1, -1)
        Thread.main.raise IOError
      end
      roll_call
    RUBY
    expect(crew.outcomes(of: [1])).to eq([3])
    expect(crew.try("comm.ready?", on: [0]) + crew.outcomes(of: [0])).to match([have_raised("IOError"), false])
  end

  it "ends a wait at once for Ctrl-C, though the process has stood still and its other thread has ended" do
    crew = crew_of(2).tap { _1.run("roll_call") }
    expect(crew.run(<<~'RUBY', on: [0])).to match([["Interrupt", be < 0.5]])
      once_waiting do
        system("kill -STOP #{$$}; sleep 0.2; kill -CONT #{$$}; sleep 0.1")
        @due = now
        Process.kill("INT", $$)
      end
      outcome { roll_call }.then { [_1.name, _1.time - @due] }
    RUBY
  end

  ["comm.all_reduce_value(value)", "comm.all_reduce(tensor, scale: 1)", "comm.all_gather(tensor)",
   "comm.all_reduce(Box.new(tensor)) && tensor"].each do |call|
    it "never pairs #{call} with a later call" do
      sums = sums_with_every_interruption(call).flatten(1)
      expect(sums).to all(match([2, eq(20).or(be_nil), eq(200).or(be_nil)]))
      expect(sums).to include([2, 20, 200], [2, nil, nil])
    end
  end
end
