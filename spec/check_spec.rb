# frozen_string_literal: true

# spec/stand_in/check.rb runs it on GPUs.
RSpec.describe "ignis-collective check", :slow do
  include Command

  let(:folder) { Dir.mktmpdir }
  let(:path) { File.join(folder, "report.txt") }
  let(:report) { File.read(path) }

  after { FileUtils.rm_rf(folder) }

  def check_with(code, flags = "") = with_fault(code) { run("#{_1} #{flags}") }

  # Yields the command's arguments. +code+ replaces one call of one process, where +super+ is the real one. The fast path takes that call on Buffers.
  def with_fault(code)
    File.write(fault = File.join(folder, "fault.rb"), <<~RUBY)
      require "ignis-collective"
      Ignis::Collective::Communicator.prepend(Module.new do
        def broadcast!(tensors, algorithm: :auto, **)
          return super unless algorithm == :tree && size == 3 && rank == 1
          #{code}
        end
      end)
    RUBY
    with_env("RUBYOPT" => "-I#{ROOT}/lib -r#{fault}", "IGNIS_UCX" => "/none") { yield "check --device cpu -e 1K -o #{path}" }
  end

  it "checks every collective by every algorithm over each link of the host" do
    status, out, err = run("check --device cpu -e 8K -o #{path}")
    cases = 10 * C::ALGORITHMS.size * 2 * 2
    expect([status, err]).to eq([0, ""])
    expect(out.lines).to match([/\Aok .* over host_memory/, /\Aok .* over shared_memory \(#{cases} of #{cases} cases right/,
                                /\Aok .* and ucx \(#{cases} of/, /\AAll \d+ cases are right. Please send #{path}/])
    expect(report).to include("cases are right", "cpu: ", *C::ALGORITHMS.map { "all_reduce by :#{_1}: " })
  end

  it "names a case that is wrong, and goes on" do
    status, out, = check_with("super.tap { tensors.first.slice(7, 2).fill(-1) }")
    cases = 10 * C::ALGORITHMS.size * 2
    failure = /broadcast of 1024 bytes in foreign memory \(float32, root \d, algorithm: :tree\): wrong elements, 2 in process 1$/
    expect([status, out.lines.drop(1)])
      .to match([1, [/\AFAILED 3 host processes .*\(#{cases - 1} of #{cases} cases right/, failure, /FAILED in 1 of its 2 parts/]])
    expect(report).to match(failure)
  end

  it "names the case in which a process dies" do
    expect(check_with("Process.kill('KILL', Process.pid)")).to match([1, /broadcast .*algorithm: :tree\): process 1 died of SIGKILL/, ""])
  end

  it "says where the results so far are, if it is interrupted" do
    outcome = with_fault("Process.kill('INT', Process.ppid); sleep") { ruby(File.join(ROOT, "exe/ignis-collective"), *_1.split) }
    expect(outcome).to match([/^Interrupted. #{path} has/, "", have_attributes(exitstatus: 130)])
    expect(report).to include("has not finished", "ok     4 host ranks")
  end

  it "ends processes that hang" do
    pids = File.join(folder, "pids")
    stop_all = "all = File.read(\"/proc/\#{Process.ppid}/task/\#{Process.ppid}/children\").split.map(&:to_i)
                ranks = all.select { File.read(\"/proc/\#{_1}/cmdline\").include?('Worker') }
                File.write('#{pids}', ranks.join(' '))
                [*(ranks - [Process.pid]), Process.pid].each { Process.kill('STOP', _1) }"
    expect(check_with(stop_all, "-T 2")).to match([1, /broadcast .*: it hangs: nothing has happened for 9 s/, ""])
    expect(File.read(pids).split.map { File.exist?("/proc/#{_1}") }).to eq([false] * 3)
  end

  it "keeps secrets, addresses and paths out of the report" do
    private = [ENV.fetch("IGNIS_TOKEN"), "192.0.2.7", "2001:db8::7", "fe80::1", "0a:1b:2c:3d:4e:5f", "enx0a1b2c3d4e5f", "/home/someone",
               "GPU-01020304-0506-0708-090a-0b0c0d0e0f10"]
    status, out, = check_with("warn 'said #{private.join(" ")}'; raise 'at #{Socket.gethostname}:80, #{private.join(", ")}'")
    expect([status, out]).to match([1, include(*private)])
    expect(report).to include("process 1 raised RuntimeError: at <private>:80, <private>, <address>", "[1] said <private>")
    expect(report).not_to include(*private, ROOT)
  end

  it "draws a progress bar on a terminal" do
    require "pty"
    shown = +""
    command = %W[#{RbConfig.ruby} #{ROOT}/exe/ignis-collective check --device cpu -e 1K -o #{path}]
    PTY.spawn({ "IGNIS_UCX" => "/none" }, *command) do |screen, _, pid|
      loop { shown << screen.readpartial(4096) }
    rescue Errno::EIO
      Process.wait(pid)
    end
    percents = shown.scan(/\r\e\[K\[#* *\] +(\d+)% /).flatten.map(&:to_i)
    expect([percents.first, percents.last, percents.sort]).to eq([0, 100, percents])
    expect(shown).to match(/\r\e\[Kok +3 host processes/)
  end

  it "fails if it is to check GPUs and finds none" do
    expect(with_env("CUDA_VISIBLE_DEVICES" => "") { run("check --device gpu -o #{path}") }).to match([1, /there is no GPU/, ""])
  end

  it "refuses bad arguments, and a report that it cannot write, before it starts", :bad_input do
    expect(["all", "-e 8", "-T 0", "--device 0", "-o #{folder}/none/report.txt"].map { run("check #{_1}").first(2) })
      .to eq([2, 2, 2, 2, 1].product([""]))
  end
end
