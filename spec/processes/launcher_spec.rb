# frozen_string_literal: true

require "etc"

RSpec.describe "ignis-collective run" do
  let(:folder) { Dir.mktmpdir }

  after { FileUtils.remove_entry(folder) }

  def command(source, *flags, arguments: [])
    File.write(script = File.join(folder, "script.rb"), <<~RUBY + source)
      require "ignis-collective"
      C = Ignis::Collective
      rank = ENV["RANK"].to_i
    RUBY
    env = { "RUBYOPT" => nil, "TMPDIR" => folder, "IGNIS_TOKEN" => nil, "HOME" => folder }
    [env, RbConfig.ruby, File.join(ROOT, "exe/ignis-collective"), "run", *flags, script, *arguments]
  end

  def launch(...) = Timeout.timeout(60) { Open3.capture3(*command(...)) }

  # Yields once each of the ranks has printed its pid.
  def while_running(source, count, *flags)
    Open3.popen2e(*command(source, "-n", count.to_s, *flags)) do |_, out, launcher|
      Timeout.timeout(60) { yield launcher, Array.new(count) { out.gets.to_i }, out }
    end
  end

  def alive?(pid) = File.read("/proc/#{pid}/stat").split[2] != "Z" rescue false # rubocop:disable Style/RescueModifier

  describe "--max-restarts" do
    let(:source) { <<~RUBY }
      attempt, limit = ENV.values_at("TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS").map(&:to_i)
      comm = C::Communicator.from_env(device: :cpu).tap(&:barrier)
      exit!(5) if rank == 1 && attempt < 2
      p [attempt, limit, comm.all_reduce([rank + 1].pack("l"), dtype: :int32).unpack1("l")]
    RUBY

    it "starts every rank again until the job succeeds" do
      expect(launch(source, "-n", "3", "--max-restarts", "4"))
        .to match(["[2, 4, 6]\n" * 3, /restarting the job \(1 of 4\).*restarting the job \(2 of 4\)\n\z/m, be_success])
    end

    it "gives up with the last attempt's status" do
      out, err, status = launch(source, "-n", "3", "--max-restarts", "1")
      expect([out, err.scan("restarting").size, status.exitstatus]).to eq(["", 1, 5])
    end

    it "does not restart a job that the user has ended" do
      Open3.popen2e(*command("puts 1; $stdout.flush; sleep", "--max-restarts", "3")) do |_, out, launcher|
        Timeout.timeout(60) do
          out.gets.then { Process.kill("TERM", launcher.pid) }
          expect([out.read.include?("restarting"), launcher.value.exitstatus]).to eq([false, 143])
        end
      end
    end
  end

  it "sets torchrun's variables and a token, and leaves the script its own arguments" do
    out, _, status = launch(<<~RUBY, "-n", "3", "--tag", arguments: %w[-n 9 --tag])
      comm = C::Communicator.from_env(device: :cpu)
      puts [*ENV.values_at(*%w[LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE MASTER_ADDR]), ENV["IGNIS_TOKEN"].size, *ARGV, comm.all_reduce([rank].pack("l"), dtype: :int32).unpack1("l")].join(" ")
    RUBY
    expect([out.lines.sort, status.exitstatus]).to eq([Array.new(3) { "[#{_1}] #{_1} 3 3 127.0.0.1 32 -n 9 --tag 3\n" }, 0])
  end

  it "shares out the cores among the ranks' math libraries, unless told otherwise" do
    threads = [nil, "5"].map { |given| with_env("OMP_NUM_THREADS" => given) { launch('puts ENV["OMP_NUM_THREADS"]', "-n", "2").first.to_i } }
    expect(threads).to match([be_between(1, [Etc.nprocessors / 2, 1].max), 5])
  end

  it "keeps lines whole, however they are written" do
    out, err, = launch('50.times { 5.times { print rank.to_s * 20_000 }; puts }; $stderr.print "é", rank', "-n", "4")
    expect(out.lines.tally).to eq(Array.new(4) { ["#{_1.to_s * 100_000}\n", 50] }.to_h)
    expect(err.force_encoding("UTF-8").lines.sort).to eq(Array.new(4) { "é#{_1}\n" })
  end

  it "stops the rest when a rank fails, even one that ignores SIGTERM", :slow do
    _, err, status = launch('trap("TERM", "IGNORE") if rank.zero?; C::Communicator.from_env(device: :cpu); rank == 2 ? exit(7) : sleep', "-n", "3",
                            "--grace", "0.3")
    expect([err, status.exitstatus]).to match([/rank 2 failed first: it exited with status 7/, 7])
  end

  it "blames the rank that the others have lost, even if it ends last" do
    _, err, status = launch(<<~RUBY, "-n", "3")
      comm = C::Communicator.from_env(device: :cpu)
      (comm.destroy!; sleep 0.4; Process.kill("KILL", $$)) if rank == 1
      comm.barrier
    RUBY
    expect([err, status.exitstatus]).to match([/rank 1 failed first: it was killed by signal 9 \(SIGKILL\)/, 137])
  end

  it "says why a rank has failed if another has exited early, and ends a failed rank's children" do
    out, err, = launch('comm = C::Communicator.from_env(device: :cpu); (puts spawn("sleep", "60"); comm.barrier) if rank.zero?', "-n", "2")
    expect(err).to match(/rank 0 failed first: it exited with status 1 because of another rank \(Lost rank 1/)
    expect(eventually(within: 5) { !alive?(Integer(out)) }).to be_nil
  end

  it "forwards a signal while no one reads its output" do
    while_running('puts $$; C::Communicator.from_env(device: :cpu); sleep 0.1; loop { puts "x" * 999 }', 2) do |launcher, pids|
      sleep(0.6).then { Process.kill("TERM", launcher.pid) }
      expect([launcher.value.exitstatus, pids.select { alive?(_1) }]).to eq([143, []])
    end
  end

  it "leaves the others running with --keep-going" do
    out, _, status = launch(<<~RUBY, "-n", "3", "--keep-going")
      comm = C::Communicator.from_env(device: :cpu)
      exit 3 if rank.zero?
      puts((comm.barrier rescue sleep(0.3) && comm.shrink.size))
    RUBY
    expect([out, status.exitstatus]).to eq(["2\n2\n", 3])
  end

  it "tells the others of a rank that exits before it joins" do
    [0, 2].each do |early|
      out, = launch("exit if rank == #{early}; p((C::Communicator.from_env(device: :cpu) rescue [$!.class, $!.ranks]))", "-n", "3")
      expect(out).to eq("[Ignis::Collective::PeerLostError, [#{early}]]\n" * 2)
    end
  end

  [0, 2].each do |late|
    it "names rank #{late} in every process if it comes only after another has timed out and exited" do
      out, = launch(<<~RUBY, "-n", "3", "--keep-going")
        sleep 0.01 until rank != #{late} || File.binread(ENV["IGNIS_EXITS"], 3) != "\\0\\0\\0"
        sleep 1 if rank == 1
        p((C::Communicator.from_env(device: :cpu, timeout: rank == 1 ? 1 : 30) rescue $!.ranks))
      RUBY
      expect(out).to eq("[#{late}]\n" * 3)
    end
  end

  it "names all the late ranks in every process, also in those ranks" do
    out, = launch(<<~RUBY, "-n", "3")
      sleep 0.01 until rank.zero? || File.binread(ENV["IGNIS_EXITS"], 1) != "\\0"
      p((C::Communicator.from_env(device: :cpu, timeout: rank.zero? ? 0.2 : 30) rescue $!.ranks))
    RUBY
    expect(out).to eq("[1, 2]\n" * 3)
  end

  it "names a rank that is killed in its second start, and not the one that its first start lost", :kills do
    out, = launch(<<~RUBY, "-n", "3", "--keep-going")
      require "socket"
      if rank == 1
        C::Communicator.from_env(device: :cpu, timeout: 0.1) rescue nil
        master = TCPServer.new(*ENV.values_at("MASTER_ADDR", "MASTER_PORT"))
        Thread.new { master.accept.then { Process.kill("KILL", $$) } }
      end
      sleep 0.01 until rank == 1 || File.binread(ENV["IGNIS_EXITS"], 3) != "\\0\\0\\0"
      p((C::Communicator.from_env(device: :cpu, timeout: 30) rescue $!.ranks))
    RUBY
    expect(out).to eq("[1]\n" * 2)
  end

  it "names to a second start the rank that has exited, and not the one that the first start lost" do
    out, = launch(<<~RUBY, "-n", "4")
      require "timeout"
      done = File.join(__dir__, "done")
      sleep 0.01 until rank != 3 || File.exist?(done)
      exit if rank == 3
      Timeout.timeout(rank == 1 ? 2 : 30) { C::Communicator.from_env(device: :cpu) } rescue sleep(2)
      exit if rank == 2
      p((C::Communicator.from_env(device: :cpu) rescue $!.ranks))
      File.write(done, "")
    RUBY
    expect(out).to eq("[2]\n" * 2)
  end

  { "a script" => [], "another command" => ["--no-ruby", RbConfig.ruby, "-I#{ROOT}/lib"] }.each do |what, flags|
    it "names the limit if the first start of #{what} finds no file descriptor" do
      out, = launch(<<~RUBY, "-n", "2", *flags)
        require "#{ROOT}/spec/rank/resources"
        puts((with_spare_descriptors(0) { C::Communicator.from_env(device: :cpu) } rescue "\#{$!.class}: \#{$!.message}"))
      RUBY
      expect(out.lines).to match([/TransportError: .*`ulimit -n`/] * 2)
    end
  end

  it "preloads libnccl.so.2 with --nccl, before what the user preloads" do
    env, *words = command(<<~RUBY, "-n", "2", "--nccl")
      require "fiddle"
      Fiddle::Function.new(Fiddle::Handle::DEFAULT["ncclGetVersion"], [Fiddle::TYPE_VOIDP], Fiddle::TYPE_INT).call(version = +"1234")
      p [version.unpack1("i"), *ENV["LD_PRELOAD"].split(":").map { File.basename(_1) }]
    RUBY
    out, = Open3.capture2(env.merge("LD_PRELOAD" => "libm.so.6"), *words)
    expect(out.lines).to eq([%([22809, "libnccl.so.2", "libm.so.6"]\n)] * 2)
  end

  it "starts a rank that has loaded the command's own code" do
    out, = launch("require 'ignis/collective/cli'; p C::Communicator.from_env(device: :cpu, &:size)", "-n", "2")
    expect(out).to eq("2\n" * 2)
  end

  context "when a rank is lost during the start" do
    let(:source) { <<~RUBY }
      told = ->(what) { File.exist?(File.join(__dir__, "\#{what}_\#{rank}")) }
      puts $$
      sleep 0.01 until told["go"]
      exit if told["exit"]
      begin
        C::Communicator.from_env(device: :cpu)
      rescue C::PeerLostError => error
        p error.ranks
        raise if told["raise"]
      rescue Interrupt
        sleep
      end
    RUBY

    def by_rank(pids) = pids.sort_by { File.read("/proc/#{_1}/environ")[/\bRANK=\d/] }
    def mark(*names) = FileUtils.touch(names.map { File.join(folder, _1) })

    def signal(name, pid)
      Process.kill(name, pid)
    rescue Errno::ESRCH
      nil
    end

    it "blames no rank that was halfway through its handshake" do
      while_running(source, 3) do |_, pids, out|
        pids = by_rank(pids)
        mark("exit_2")
        # One rank runs at a time: 0 listens, 1 says hello, 0 answers, 2 exits, and 1 sends its proof.
        [0, 1, 0, 2, 1].each do |rank|
          mark("go_#{rank}")
          signal("CONT", pids[rank])
          sleep(0.3).then { signal("STOP", pids[rank]) }
        end
        pids.each { signal("CONT", _1) }
        expect(out.read).to eq("[2]\n" * 2)
      end
    end

    it "names the cause to a late rank, though the others have ended before it" do
      while_running(source, 4, "--keep-going") do |_, pids, out|
        pids = by_rank(pids)
        mark("go_0", "go_1", "go_2")
        sleep(1.5).then { signal("INT", pids[2]) }
        eventually { pids[0, 2].none? { File.exist?("/proc/#{_1}") } }
        mark("go_3")
        expect(Array.new(3) { out.gets }).to eq(["[2]\n"] * 3)
      ensure
        signal("KILL", pids[2])
      end
    end

    { "rescues the error" => [], "fails too" => ["raise_1"] }.each do |what, marks|
      it "names the cause to a late rank, though the launcher finds it ended together with one that #{what}" do
        while_running(source, 4, "--keep-going") do |launcher, pids, out|
          pids = by_rank(pids)
          mark(*marks, "go_0", "go_1", "go_2")
          sleep(1.5).then { signal("STOP", launcher.pid) }
          signal("KILL", pids[2])
          eventually { pids[0, 3].none? { alive?(_1) } }
          signal("CONT", launcher.pid)
          eventually { pids[0, 3].none? { File.exist?("/proc/#{_1}") } }
          mark("go_3")
          expect(out.readlines.grep(/^\[/)).to eq(["[2]\n"] * 3)
        end
      end
    end
  end

  it "forwards signals" do
    # The signal may come while `puts` still holds the output's lock, which `syswrite` does not need.
    source = '%w[USR1 TERM].each { |name| trap(name) { $stdout.syswrite(name + $/); exit if name == "TERM" } }; puts $$; sleep'
    while_running(source, 2) do |launcher, _, out|
      heard = %w[USR1 TERM].map { |name| Process.kill(name, launcher.pid).then { Array.new(2) { out.gets.chomp } } }
      expect([heard, launcher.value.exitstatus]).to eq([[%w[USR1 USR1], %w[TERM TERM]], 0])
    end
  end

  it "leaves no rank and no file when it is killed, ten times, some during the start", :slow do
    before = Dir.children("/dev/shm")
    10.times do |round|
      while_running('puts $$; comm = C::Communicator.from_env(device: :cpu); loop { comm.all_reduce("\0" * 400_000) }', 3) do |launcher, pids|
        sleep round * 0.005
        Process.kill("KILL", round.even? ? launcher.pid : pids.first)
        sleep 0.01 while launcher.alive? || pids.any? { alive?(_1) }
      end
    end
    expect([Dir.children(folder), Dir.children("/dev/shm") - before]).to eq([["script.rb"], []])
  end

  it "keeps its shared memory out of /dev/shm, whose size is then no limit" do
    out, = launch(<<~RUBY, "-n", "2")
      comm = C::Communicator.from_env(device: :cpu).tap { _1.all_reduce(C::Buffer.zeros(9999)) }
      puts File.readlines("/proc/self/maps").grep(/ rw-s /).map { _1.split[5] }.uniq
    RUBY
    expect(out).to eq("/memfd:ignis-collective\n" * 2)
  end

  { %w[-n 0 x.rb] => /-n takes/, %w[-n 2] => /needs a script/,
    %w[-n 2 missing.rb] => /no script "missing.rb"/, %w[--nope] => /invalid option/ }.each do |flags, message|
    it "refuses #{flags.join(" ")}" do
      _, err, status = ruby(File.join(ROOT, "exe/ignis-collective"), "run", *flags)
      expect([err, status.exitstatus]).to match([message, 2])
    end
  end
end
