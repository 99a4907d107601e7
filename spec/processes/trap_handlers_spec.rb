# frozen_string_literal: true

RSpec.describe "A trap handler that runs while a call waits" do
  # Not a standing crew, whose processes may have threads left from other examples.
  let(:crew) { crew_of(2).tap { _1.run("roll_call") } }

  # What each rank's all-reduce of a String gives. Rank 1 arrives only after rank 0's handler has run.
  def reduce_while_trapping(handler, floats: 1, call: "comm.all_reduce(@tensor)")
    call = "#{call}; @tensor.unpack('f*').uniq"
    crew.run("@tensor = [rank + 1].pack('f') * #{floats}; trap('USR1') { @seen = outcome { #{handler} }; report(:handled) }; nil")
    crew.start_waiting(call, on: [0])
    crew.signal("USR1", 0)
    expect(crew.outcomes(of: [0])).to eq([:handled])
    crew.start(call, on: [1])
    crew.outcomes
  end

  { "one thread" => "nil", "two threads" => "Thread.new { sleep }; nil" }.each do |threads, start_threads|
    it "cannot resize the String, in a process with #{threads}" do
      crew.run(start_threads)
      [1, 4000].each do |floats|
        expect(reduce_while_trapping("@tensor.clear", floats:)).to all(eq([3]))
        expect(crew.run("[@seen, @tensor.clear]", on: [0])).to match([[have_raised("RuntimeError", /locked/), ""]])
      end
    end
  end

  it "keeps its copy of the String, however the call holds that" do
    lists = ["[@tensor]", "[C::Buffer.wrap(@tensor)]", "C::Buffer.wrap(@tensor).then { [_1.slice(0, 1), _1.slice(1, _1.size - 1)] }"]
    calls = lists.map { "comm.all_reduce_many([#{_1}])" } << "comm.all_reduce(@tensor)"
    calls.product([2, 100, 4000]) do |call, floats|
      expect(reduce_while_trapping("@tensor.dup.tap { GC.start }", floats:, call:)).to all(eq([3]))
      expect(crew.run("@seen.unpack('f*').uniq", on: [0])).to eq([[1]])
    end
  end

  it "can save the String to a file" do
    Dir.mktmpdir do |folder|
      expect(reduce_while_trapping("File.binwrite('#{folder}/saved', @tensor)", floats: 100_000)).to all(eq([3]))
      expect(File.binread("#{folder}/saved")).to eq([1].pack("f") * 100_000)
    end
  end

  it "fails the communicator if it freezes the String" do
    outcomes = reduce_while_trapping("Kernel.instance_method(:freeze).bind_call(@tensor)")
    expect(outcomes.first).to have_raised(/Frozen|Runtime/, /modify/)
    # The call has ended for the other, so rank 0 must not repeat it.
    expect(crew.run("[outcome { roll_call }.name, roll_call(comm.shrink)]")).to all(eq(["PeerLostError", 3]))
  end

  it "is told that its own call cannot wait, which harms neither the first nor the next" do
    ["roll_call", "comm.barrier", "comm.all_reduce_value(1.0)", "comm.broadcast_object(1)", "comm.send('ab', dest_rank: 1)",
     "comm.recv(+'ab', src_rank: 1)"].each do |call|
      expect(reduce_while_trapping(call)).to all(eq([3]))
      expect(crew.try("@seen", on: [0])).to all(have_raised("CommunicatorError", /trap handler/))
      expect(crew.run("roll_call")).to all(eq(3))
    end
  end

  it "can leave its call to a new thread, while another thread's call waits" do
    crew.run(<<~RUBY, on: [0])
      first = waiting(Thread.new { roll_call })
      trap("USR1") { @seen = outcome { comm.all_reduce_value(10) } }
      Process.kill("USR1", Process.pid)
      Thread.pass until @seen
      @threads = [first, Thread.new { comm.all_reduce_value(10) }]
      nil
    RUBY
    expect(crew.run("[roll_call, comm.all_reduce_value(1)]", on: [1])).to eq([[3, 11]])
    expect(crew.run("[@seen.name, *@threads.map(&:value)]", on: [0])).to eq([["CommunicatorError", 3, 11]])
  end
end
