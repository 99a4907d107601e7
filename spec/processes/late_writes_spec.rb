# frozen_string_literal: true

RSpec.describe "What a call may write" do
  [Helpers::MODES.first, Helpers::A_GPU_EACH].each do |mode|
    it "leaves a survivor's Buffer alone when a paused rank resumes, with #{mode.name}", mode.metadata.merge(slow: true) do
      crew = crew_of(3)
      crew.run("@t = C::Buffer.zeros(1 << 22, dtype: :int32, device: comm.device).fill(1); reopen(timeout: 1)")
      crew.run("comm.all_reduce(@t); nil")
      crew.start("loop { comm.all_reduce(@t, op: :max) }")
      sleep(0.2).then { crew.signal("STOP", 2) }
      expect(crew.outcomes(of: [0, 1])).to all(have_raised("TimeoutError"))
      crew.run("@comm = comm.shrink; @t.fill(7); nil", on: [0, 1])
      crew.signal("CONT", 2)
      expect(crew.outcomes(of: [2])).to all(have_raised("TimeoutError"))
      expect(crew.run("[distinct(@t), distinct(comm.all_reduce(@t))]", on: [0, 1])).to all(eq([[7], [14]]))
    end
  end

  # Rank 0 runs the code, in which @work is an all-reduce of 4000 floats that cannot end before rank 1 adds its twos.
  def around_pending_call(before, after)
    crew = crew_of(2).tap { _1.run("roll_call") }
    crew.run("#{before}; nil", on: [0])
    crew.run("comm.all_reduce(buffer([2] * 4000)); nil", on: [1])
    crew.run("@work.wait; #{after}", on: [0]).first
  end

  it "leaves a copy of a String alone that is made during an asynchronous call" do
    before = "@string = [1].pack('f') * 4000; @work = comm.all_reduce(@string, async: true); @copies = [@string.dup.freeze, @string[8..]]"
    expect(around_pending_call(before, "[@string, *@copies].map { _1.unpack('f*').uniq }")).to eq([[3], [1], [1]])
  end

  it "leaves a copy of a String alone that another thread makes during a call" do
    before = "@string = [1].pack('f') * 4000; thread = waiting(Thread.new { comm.all_reduce(@string) }); @copy = @string.dup; " \
             "@work = Object.new.tap { _1.define_singleton_method(:wait) { thread.join } }"
    expect(around_pending_call(before, "[@string, @copy].map { _1.unpack('f*').uniq }")).to eq([[3], [1]])
  end

  { "another thread" => "Thread.new { loop { keep.call.then { sleep 0.001 } } }",
    "a trap handler" => "trap('USR1', keep); @sender = spawn(\"while kill -USR1 \#{$$}; do sleep 0.002; done\")" }.each do |copier, start|
    it "leaves the copies of a String alone that #{copier} makes during fills, copies and calls" do
      expect(crew_of(1).run(<<~RUBY)).to eq([[[], []]])
        string, twos, threes = [0, 2, 3].map { [_1].pack("l") * (1 << 21) }
        view, copies = C::Buffer.wrap(string, dtype: :int32), []
        keep = proc { copies << string.dup.then { [_1, _1.unpack1("l"), _1.unpack1("l", offset: _1.size - 4)] } if copies.size < 30 }
        #{start}
        writes = { 1 => -> { view.fill(1) }, 2 => -> { view.copy_from(twos) }, 3 => -> { comm.all_reduce(threes, dtype: :int32, into: view) } }
        wrong = []
        writes.each { |value, write| wrong << value if write.call && distinct(string) != [value] } while copies.size < 30
        Process.wait(@sender) if @sender && Process.kill("TERM", @sender)
        [wrong, copies.reject { |copy, *ends| ends == [copy.unpack1("l"), copy.unpack1("l", offset: copy.size - 4)] }.map { _1.drop(1) }]
      RUBY
    end
  end

  it "lets a later call write a String that an asynchronous one still reads" do
    crew = crew_of(2).tap { _1.run("roll_call") }
    [2, 100_000].product([false, true]) do |count, async|
      crew.start("sleep 0.1; [2, 4].each { comm.all_reduce(buffer([_1] * #{count})) }", on: [1])
      expect(crew.run(<<~RUBY, on: [0]).first).to eq([[3], [5], [1]])
        string = [1].pack("f") * #{count}
        first = comm.all_reduce(string, into: buffer([0] * #{count}), async: true)
        copy = string.dup
        comm.all_reduce(string, async: #{async}).then { _1.wait if #{async} }
        [first.value.to_binary, string, copy].map { _1.unpack("f*").uniq }
      RUBY
      crew.outcomes(of: [1])
    end
  end

  it "keeps the bytes that one communicator has yet to read, when another has written the String" do
    before = <<~RUBY.chomp
      @string = [1].pack("f") * 4000
      @work = comm.all_reduce(@string, into: buffer([0] * 4000), async: true)
      C::Communicator.open(host_ranks: 2) { _1.all_reduce([@string, buffer([4] * 4000)]) }
      GC.start
      @others = Array.new(200) { [7].pack("f") * 4000 }
    RUBY
    expect(around_pending_call(before, "[@work.value.to_a.uniq, @string.unpack('f*').uniq]")).to eq([[3], [5]])
  end

  it "refuses to fill a String that a call is using, rather than lose the write" do
    before = "@string = [1].pack('f') * 4000; @work = comm.all_reduce(@string, async: true); @fill = outcome { C::Buffer.wrap(@string).fill(9) }"
    expect(around_pending_call(before, "[@fill, @string.unpack('f*').uniq]")).to match([have_raised("RuntimeError", /locked/), [3]])
  end

  { "an FFI::MemoryPointer" => "FFI::MemoryPointer.new(16_000) { |memory| @work = comm.all_reduce(memory, async: true) }",
    "a slice of one" => "FFI::MemoryPointer.new(16_000) { |memory| @work = comm.all_reduce(memory.slice(0, 16_000), async: true) }",
    "a Fiddle::Pointer" => "Fiddle::Pointer.malloc(16_000, Fiddle::RUBY_FREE) { |memory| @work = comm.all_reduce(memory, async: true) }" }
    .each do |what, code|
    it "leaves other memory alone if #{what} is freed during a call", needs: :ffi do
      before = "#{code}; @others = Array.new(200) { FFI::MemoryPointer.new(16_000).write_array_of_float([7] * 4000) }"
      expect(around_pending_call(before, "@others.flat_map { _1.read_array_of_float(4000) }.uniq")).to eq([7])
    end
  end

  it "keeps an FFI::AutoPointer from being freed until the call has ended", needs: :ffi do
    before = <<~RUBY.chomp
      @memory, @freed = FFI::MemoryPointer.new(16_000), 0
      @auto = FFI::AutoPointer.new(FFI::Pointer.new(@memory.address), proc { @freed += 1 })
      @work = comm.all_reduce(C::Buffer.wrap(@auto, nbytes: 16_000), async: true)
      @early = outcome { @auto.free }
    RUBY
    expect(around_pending_call(before, "@auto.free; [@early.message, @freed]")).to match([/while a collective is using/, 1])
  end

  it "refuses a pointer that has been freed", :bad_input, needs: :ffi do
    expect { communicator(1).all_reduce(FFI::MemoryPointer.new(16).tap(&:free)) }.to raise_error(ArgumentError, /has been freed/)
  end

  it "refuses a slice of an IO::Buffer over a frozen String", :bad_input do
    # Ruby 3.1 itself crashes when it collects such a slice, so this runs in a child that never does.
    outcome = in_child do
      GC.disable
      communicator(2).broadcast!([[5].pack("f") * 4, IO::Buffer.for(([1] * 400).pack("f*").freeze).slice(0, 16)])
    end
    expect(outcome).to start_with("FrozenError")
  end
end
