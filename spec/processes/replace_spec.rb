# frozen_string_literal: true

RSpec.describe "ignis-collective run --replace" do
  include Command
  include_context "with launchers"
  include_context "with elastic scripts"

  def replacing(count, source = "work", flags: []) = start_run("-n", count, "--replace", *flags, elastic_script(source))

  it "replaces each rank in turn, rank 0 first, with the same variables and prefix" do
    job = replacing(3, 'puts "as " + ENV.values_at("LOCAL_RANK", "IGNIS_JOIN").inspect; work', flags: ["--tag"])
    3.times do |rank|
      Process.kill("KILL", pid_of(job, rank, size: 3))
      pid_of(job, rank, size: 3, nth: 2)
    end
    mark("done")
    expect(ending(job)).to eq([[3, 3, 3], 0])
    expect(job.lines.grep(/ as /)).to match_array([0, 1, 2].product([nil, "1"]).map { |rank, join| "[#{rank}] as #{[rank.to_s, join]}" })
    expect(remarks(job)).to eq(Array.new(3) { "rank #{_1} was killed by signal 9 (SIGKILL); replacing it (1 of 3)" })
  end

  { "gives way" => "nil", "ignores SIGTERM" => 'trap("TERM", "IGNORE")' }.each do |manner, code|
    it "succeeds when the others finish while a replacement that #{manner} is waiting" do
      job = replacing(2, "#{code}; mark('done') if joining?; comm; exit 3 if rank == 1; work(grows: false)", flags: %w[--grace 0.3])
      expect(ending(job)).to eq([[1], 0])
      expect(remarks(job)).to eq(["rank 1 exited with status 3; replacing it (1 of 3)", "the job has ended before it admitted rank 1"])
    end
  end

  it "ends a stopped rank that the others have dropped, once they have finished" do
    job = replacing(3, <<~RUBY, flags: %w[--grace 0.3])
      $comm = Ignis::Collective::Communicator.from_env(device: :cpu, timeout: 3)
      Process.kill("STOP", $$) if rank == 2
      comm.barrier rescue $comm = comm.shrink
      mark("done")
      work
    RUBY
    expect([ending(job), remarks(job)]).to eq([[[2, 2], 0], ["the job has ended without rank 2"]])
  end

  it "fails if the last member does, though another has finished" do
    job = replacing(2, 'comm.barrier; (sleep 0.01 until File.binread(ENV["IGNIS_EXITS"], 1) != "\0"; exit 4) if rank == 1')
    expect([job.result.last, remarks(job)]).to eq([4, ["rank 1 failed first: it exited with status 4"]])
  end

  { "a founder" => "", "a replacement" => "comm; exit 3 if rank == 1 && !joining?; mark('done') if joining?; work" }.each do |who, prelude|
    it "fails if #{who} does after its last collective, though the others finish later" do
      job = replacing(2, "sleep if marked?('failed'); #{prelude}; comm.barrier; (mark('failed'); exit 4) if rank == 1; sleep 1")
      expect([job.result.last, remarks(job).last]).to match([4, /rank 1 failed first: it exited with status 4/])
    end
  end

  { "before" => "exit 5 if joining?; comm; exit 5 if rank == 1", "after" => "comm; exit 5 if rank == 1" }.each do |time, code|
    it "gives up on a rank whose replacements fail #{time} their admission, and stops the job" do
      job = replacing(2, "#{code}; work", flags: %w[--max-replacements 2])
      expect(job.result.last).to eq(5)
      expect(remarks(job)).to match([/\(1 of 2\)/, /\(2 of 2\)/, /giving up on rank 1/, /rank 1 failed first: .* 5; stopping the other ranks/])
    end
  end

  it "leaves the others running after it has given up, with --keep-going" do
    job = replacing(2, "comm; exit 5 if rank == 1; work", flags: %w[--max-replacements 1 --keep-going])
    await_output(job, /failed first/)
    mark("done")
    expect(ending(job)).to eq([[1], 5])
  end

  it "counts anew once a replacement has been a member for a minute" do
    replacements = C::CLI.const_get(:Run)::Replacements.new(1)
    failure = C::CLI.const_get(:Run)::Failure.new(0, Process.wait2(spawn("false")).last, nil, 1)
    numbers = [[0.0, 100.0], [160.0, 300.0], [359.0, 400.0]].map do |failed_at, admitted_at|
      replacements.add(failure, failed_at).tap { replacements.note_members([0], admitted_at) }
    end
    expect(numbers).to eq([1, 1, nil])
  end

  it "replaces no rank that fails before the job has started" do
    job = replacing(3, "exit 7 if rank == 2; work")
    expect([job.result.last, remarks(job)]).to match([7, [/rank 2 failed first: it exited with status 7/]])
  end

  it "blames the first rank when the others do not outlive it, and then restarts the job if it may" do
    source = "comm.barrier; exit!(6) if rank == 1; comm.barrier"
    job = replacing(3, source, flags: %w[--max-restarts 1])
    expect([job.result.last, remarks(job).grep(/first|restarting/)]).to match([6, [/rank 1 failed first/, /restarting/, /rank 1 failed first/]])
  end

  { "TERM" => 143, "INT" => 130 }.each do |signal, status|
    it "ends members and waiting replacements on SIG#{signal}, and replaces none of them" do
      job = replacing(3, 'puts "waiting " + $$.to_s if joining?; work(grows: false)')
      Process.kill("KILL", pid_of(job, 1, size: 3))
      waiting = await_output(job, /waiting (\d+)/).flatten.first
      job.signal(signal)
      expect([job.result.last, remarks(job).grep(/replacing|failed/).size, alive?(waiting)]).to eq([status, 1, false])
    end
  end

  it "lets the members go on when a signal that they trap ends a waiting replacement" do
    job = replacing(2, 'joining? ? puts("waiting") : trap("USR1") {}; work(grows: false)', flags: %w[--grace 0])
    Process.kill("KILL", pid_of(job, 1, size: 2))
    await_output(job, /waiting/)
    job.signal("USR1")
    await_output(job, /waiting/, 2)
    mark("done")
    expect(ending(job)).to eq([[1], 0])
  end

  it "ends a replaced rank's children, and its replacement's when the launcher is killed" do
    job = replacing(2, 'puts "child " + spawn("sleep", "90").to_s if rank == 1; work')
    Process.kill("KILL", pid_of(job, 1, size: 2))
    first, second = await_output(job, /child (\d+)/, 2).flatten
    eventually { !alive?(first) }
    expect { job.signal("KILL") && eventually { !alive?(second) } }.to change { alive?(second) }.to(false)
  end

  { "--max-replacements 2" => /needs --replace/, "--replace --max-replacements 0" => /from 1 to/,
    "--replace --nnodes 2 --master 127.0.0.1:1 --max-restarts 1" => /--max-restarts cannot .* with --replace/ }.each do |flags, message|
    it("refuses #{flags}") { expect(run("run #{flags} #{__FILE__}")).to match([2, "", message]) }
  end
end
