# frozen_string_literal: true

RSpec.describe "Stopping a job" do
  include_context "with launchers"

  # Starts two ranks, and returns once both have called +ready+.
  def running(source, *flags, **options)
    start_run("-n", 2, *flags, script("def ready = mark(\"ready\#{rank}\")\n#{source}"), **options).tap { 2.times { await("ready#{_1}") } }
  end

  def pids_in(job) = job.output.scan(/^pid (\d+)/).flatten.map(&:to_i)

  # Rank 1 ends at once. Rank 0 then saves, which any further signal would cut short.
  let(:saver) { <<~RUBY }
    $stderr.reopen(File::NULL)
    begin
      ready
      sleep
    ensure
      (mark("saving"); await("go"); sleep 0.2; puts "saved") if rank.zero?
    end
  RUBY

  { "TERM" => 143, "INT" => 130, "USR1" => 138 }.each do |signal, status|
    it "takes a rank that a forwarded SIG#{signal} ends for no failure, and lets the others finish" do
      job = running(saver, "--max-restarts", 1)
      job.signal(signal)
      await("saving").then { mark("go") }
      expect(job.result).to eq(["saved\n", status])
    end
  end

  it "lets ranks that trap SIGQUIT go on beyond the grace period" do
    job = running("trap('QUIT') { mark('trapped') }; ready; await('go')", "--grace", 0)
    job.signal("QUIT")
    await("trapped").then { sleep 0.3 }.then { mark("go") }
    expect(job.result).to eq(["", 0])
  end

  it "lets an ensure finish when a scheduler signals the rank too" do
    job = running("File.write(File.join(__dir__, 'pid'), $$) if rank.zero?\n#{saver}")
    job.signal("TERM")
    await("saving")
    Process.kill("TERM", File.read(File.join(folder, "pid")).to_i)
    mark("go")
    expect(job.result).to eq(["saved\n", 143])
  end

  it "sends one SIGTERM, though a rank fails and the launcher gets another, and reports the failure" do
    job = running(<<~RUBY)
      terms = 0
      previous = trap("TERM") { terms += 1; previous.call }
      ready
      sleep 0.01 while terms.zero?
      exit 4 if rank == 1
      await("go"); sleep 0.2
      puts terms
    RUBY
    job.signal("TERM")
    eventually { job.output.include?("failed") }
    job.signal("TERM").then { mark("go") }
    expect(job.result).to eq(["ignis-collective: rank 1 failed first: it exited with status 4\n1\n", 4])
  end

  it "kills all that the job has started once the grace period is over, daemons too" do
    job = running(<<~RUBY, "--grace", 0.3)
      trap("TERM", "IGNORE")
      puts "pid \#{spawn("sleep", "100", pgroup: true)}"
      Process.wait(fork { Process.setsid; puts "pid \#{spawn({}, "sleep", "100", unsetenv_others: true)}" })
      ready
      sleep if rank.zero?
    RUBY
    job.signal("TERM")
    expect([job.result, pids_in(job).map { alive?(_1) }]).to match([[/killing rank 0/, 137], [false] * 4])
  end

  it "waits for a worker whose shell has ended, and spares a child that the launcher had before" do
    launcher = [*run_command, "-n", 1, "--no-ruby", "sh", "-c", '"$@"; :', "sh", RbConfig.ruby, script("def ready = mark('ready')\n#{saver}")]
    job = start("sh", "-c", 'sleep 100 >/dev/null 2>&1 & echo "pid $!"; exec "$@"', "sh", *launcher)
    await("ready").then { job.signal("TERM") }
    await("saving").then { mark("go") }
    expect([job.result, alive?(pids_in(job).first)]).to match([[/saved/, 143], true])
  ensure
    pids_in(job).each { Process.kill("KILL", _1) if alive?(_1) }
  end

  it "leaves no child of a rank when the launcher is killed" do
    job = running("puts \"pid \#{spawn('sleep', '100')}\"; ready; sleep")
    eventually { pids_in(job).size == 2 }
    job.signal("KILL")
    expect(eventually { pids_in(job).none? { alive?(_1) } }).to be_nil
  end

  it "keeps a rank that is saving from the broken pipe of a reader that has gone" do
    IO.pipe do |reader, writer|
      job = running("trap('TERM') { mark('saving'); await('go'); 9.times { puts 1; sleep 0.03 }; exit }; ready; sleep", out: writer)
      job.signal("TERM")
      await("saving").then { reader.close }.then { mark("go") }
      expect(job.result).to eq(["", 0])
    end
  end

  it "is not caused by a full disk under the output" do
    expect(start_run(script("9.times { puts 1; sleep 0.03 }"), out: "/dev/full").result).to match([/\A.*some output was lost.*\n\z/, 0])
  end

  it "is not caused by having no folder to write to" do
    skip "needs the privilege to make mount namespaces" unless system("unshare", "-m", "true", err: File::NULL)
    read_only = 'for folder in /tmp "$PWD"; do mount --bind "$folder" "$folder" && mount -o remount,bind,ro "$folder" || exit; done; cd "$PWD"'
    job = start("unshare", "-m", "sh", "-c", "#{read_only}; exec \"$@\"", "sh", *run_command, "-n", 2, script("p comm.all_reduce_value(1)"),
                env: { "TMPDIR" => nil, "TMP" => nil, "TEMP" => nil }, chdir: folder)
    expect(job.result).to eq(["2\n2\n", 0])
  end
end
