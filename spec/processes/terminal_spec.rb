# frozen_string_literal: true

require "io/console"
require "pty"

RSpec.describe "ignis-collective run on a terminal" do
  include_context "with launchers"

  let(:shown) { "".b }

  # Yields the user's end of the terminal. Returns the exit status, and whether the terminal still echoes.
  def on_terminal(source, *flags, env: {})
    PTY.open do |terminal, device|
      terminal.winsize = [30, 100]
      @terminal = terminal
      job = start("setsid", "--ctty", *run_command, "-n", 2, *flags, script(source), env:, in: device, out: device, err: device)
      yield terminal
      [job.result.last, device.echo?]
    end
  end

  # Answers a line editor's question for the cursor's place, as a terminal does.
  def see(text)
    terminal = instance_variable_get(:@terminal)
    eventually do
      more = terminal.wait_readable(0) ? terminal.readpartial(4096) : ""
      more.scan("\e[6n") { terminal.write("\e[1;1R") }
      (shown << more).match?(text)
    end
  rescue Timeout::Error
    raise "#{text.inspect} is not among #{shown.inspect}"
  end

  it "shows rank 0's progress bar and prompt, and keeps the other ranks' lines apart from them" do
    source = <<~'RUBY'
      (print "who"; await("drawn"); puts "le #{$stdout.tty?} #{$stdin.gets.inspect}"; exit) if rank == 1
      2.times { $stderr.print "\rbatch #{_1}" }
      print " go on? "
      puts "got #{$stdin.gets.chomp}"
    RUBY
    ending = on_terminal(source, "--tag") do |terminal|
      see(/\r\[0\] batch 1 go on\? \z/).then { mark("drawn") }
      see(/go on\? \r\n\[1\] whole false nil\r\n\z/).then { terminal.puts "yes" }
      see(/\[0\] got yes\r\n/)
    end
    expect(ending).to eq([0, true])
  end

  it "gives binding.irb to the rank that --console names" do
    ending = on_terminal("answer = 41 + rank\nbinding.irb if rank == 1\n", "--console", 1, env: { "RUBYOPT" => nil, "TERM" => "xterm" }) do |terminal|
      see(/irb\(main\)/).then { terminal.write("answer * 100\r") }
      see(/4200.*irb\(main\)/m).then { terminal.write("exit\r") }
    end
    expect(ending).to eq([0, true])
  end

  it "passes on the window's size and Ctrl-C, and mends the mode that a rank has left" do
    source = <<~RUBY
      require "io/console"
      trap("INT") { exit!(130) }
      ($stdout.syswrite("trapping" + $/); sleep) if rank == 1
      $stdin.echo = false
      trap("WINCH") { $stdout.syswrite($stdout.winsize.inspect + $/) }
      p $stdout.winsize
      sleep
    RUBY
    ending = on_terminal(source) do |terminal|
      see(/trapping/)
      see(/\[30, 100\]/).then { terminal.winsize = [40, 120] }
      see(/\[40, 120\]/).then { terminal.write("\C-c") }
    end
    expect(ending).to eq([130, true])
  end
end
