# frozen_string_literal: true

# The driver is loaded once a process, so each of these runs other specs in a child.
RSpec.describe "A stand-in for the driver", :slow, :stand_in, needs: :ffi do
  before { skip "needs cargo, g++ and make" unless StandIn.can_build? }

  # Returns the violations in the log. Unless +skips+, every example must run.
  def run_specs(machine, *arguments, skips: false)
    Dir.mktmpdir do |folder|
      log = File.join(folder, "log")
      out, err, status = ruby(Gem.bin_path("rspec-core", "rspec"), *arguments, env: StandIn.env(machine, log:), chdir: ROOT)
      has_passed = status.success? && out.match?(/^[1-9]\d* examples, 0 failures#{"(, \\d+ pending)?" if skips}$/)
      StandIn.violations(log).tap { expect(has_passed).to be(true), [*_1.first(5), out, err].join("\n") }
    end
  end

  %i[nvswitch nvswitch_guest cube_mesh two_sockets geforces broken wsl2].each do |machine|
    it "finds the links of the machine #{machine}, and runs every collective on them" do
      expect(run_specs(machine, "spec/stand_in/machine.rb")).to eq([])
    end
  end

  { all: "between all", none: "between none", islands: "within two islands" }.each do |machine, where|
    it "runs every collective with no NVML and peer access #{where}", release: machine != :all do
      expect(run_specs(machine, "spec/multi_gpu_spec.rb", "spec/stand_in/launches.rb")).to eq([])
    end

    it "orders one stream with every GPU's default stream, with peer access #{where}" do
      expect(run_specs(machine, "spec/default_streams_spec.rb", skips: machine == :none)).to eq([])
    end
  end

  { nvswitch: "all links mapped", none: "all links staged", broken: "links of both kinds" }.each do |machine, links|
    it "runs the specs between processes with a GPU each and #{links}", release: machine == :broken do
      names = %w[collectives faults fibers gpu graphs group point_to_point slots split streaming unequal_ranks work]
      expect(run_specs(machine, *names.map { "spec/processes/#{_1}_spec.rb" }, "--example", "with a GPU each", skips: true)).to eq([])
    end
  end

  { nvswitch: "mapped", none: "staged" }.each do |machine, links|
    it "makes one launch of a call between processes whose links are #{links}" do
      expect(run_specs(machine, "spec/stand_in/slots.rb")).to eq([])
    end
  end

  { nvswitch: [], none: ["--example", "with a GPU each"] }.each do |machine, filter|
    it "drives libnccl.so.2 from C on the machine #{machine}" do
      expect(run_specs(machine, "spec/nccl_spec.rb", *filter)).to eq([])
    end
  end

  it "runs collectives through the switch, and falls back if any step of its set-up fails" do
    expect(run_specs(:nvswitch, "spec/multicast_spec.rb", "spec/stand_in/multicast.rb")).to eq([])
  end

  it "runs calls on streams between hosts as one kernel, and gives UCX their GPU memory" do
    files = %w[spec/hosts/served_spec.rb spec/stand_in/served.rb spec/processes/gpu_spec.rb]
    expect(run_specs(:nvswitch, *files, "--example", "four GPUs served", "--example", "unless UCX can", skips: true)).to eq([])
  end

  it "runs the specs of streams between processes under WSL2" do
    expect(run_specs(:wsl2, "spec/processes/gpu_spec.rb", "--example", "with one GPU ", "--example", "with two GPUs", skips: true)).to eq([])
  end

  it "gives the reference's bits with the kernels of every dtype" do
    files = %w[spec/collectives_spec.rb spec/compression_spec.rb spec/checksum_spec.rb]
    expect(run_specs(:nvswitch, *files, "--tag", "gpus", "--example-matches", "two GPUs behaves like (exact|scales)|ompress|checksum")).to eq([])
  end

  it "runs all other specs that need GPUs, but for the slow ones", :release, :two_cores do
    # In two parts side by side, since each keeps about one core busy.
    parts = [%w[spec/processes spec/hosts], %w[--exclude-pattern spec/{multi_gpu,processes/**/*,hosts/**/*}_spec.rb]]
    runs = parts.map { |files| Thread.new { run_specs(:nvswitch, "--tag", "gpus", "--tag", "~slow", *files, skips: true) } }
    expect(runs.flat_map(&:value)).to eq([])
  end

  context "with AMD's GPUs" do
    StandIn::AMD_MACHINES.each do |machine|
      it "finds the links of the machine #{machine}, and runs every collective on them", release: machine == "mi300x" do
        expect(run_specs(machine, "spec/stand_in/machine.rb")).to eq([])
      end
    end

    it "runs the shared examples in one process" do
      expect(run_specs(:mi300x, "spec/collectives_spec.rb", "--tag", "gpus", "--example", "two GPUs", skips: true)).to eq([])
    end

    { mi300x: "all links mapped", mi210: "links of both kinds" }.each do |machine, links|
      it "runs the specs between processes with a GPU each and #{links}", release: machine == :mi210 do
        names = %w[collectives faults group point_to_point slots]
        expect(run_specs(machine, *names.map { "spec/processes/#{_1}_spec.rb" }, "--example", "with a GPU each", skips: true)).to eq([])
      end
    end

    it "keeps HIP's own rules" do
      expect(run_specs(:mi210, "spec/stand_in/amd.rb")).to eq([])
    end

    it "reports each misuse of HIP" do
      expect(run_specs(:mi210, "spec/stand_in/amd_misuse.rb")).not_to be_empty
    end
  end

  it "reads a GPU's health, and raises if the driver fails" do
    expect(run_specs(:nvswitch, "spec/stand_in/health.rb", "spec/stand_in/driver_faults.rb")).to eq([])
  end

  it "finds faults that a link's probe misses, in a communicator's self-test and in the command check" do
    expect(run_specs(:nvswitch, "spec/stand_in/self_test.rb", "spec/stand_in/check.rb")).to eq([])
  end

  it "reports each kind of misuse" do
    expect(run_specs(:islands, "spec/stand_in/misuse.rb")).not_to be_empty
  end

  context "with the kernels under ThreadSanitizer", :release do
    # +weakened+ is a function of the kernels, whose atomics then order nothing.
    def burst(algorithm, weakened: nil)
      Dir.mktmpdir do |folder|
        env = StandIn.env(:all, log: File.join(folder, "log")).merge(StandIn.sanitizer_env, "STAND_IN_WEAKEN" => weakened)
        ruby(File.join(StandIn::SOURCE, "flags.rb"), algorithm, env:)
      end
    end

    # One of the engine's own tests of the slot kernels. Only its program may have the sanitizer's library.
    def slot_burst(test, weakened: nil)
      Dir.mktmpdir do |folder|
        env = StandIn.env(:all, log: File.join(folder, "log")).merge(StandIn.sanitizer_env, "STAND_IN_WEAKEN" => weakened)
        runner = "target.'cfg(all())'.runner = ['env', 'LD_PRELOAD=#{env.delete("LD_PRELOAD")}']"
        Open3.capture2e(env, *%w[cargo test --workspace --exclude ignis_collective --locked --lib --config], runner,
                        "--", "--ignored", test, chdir: ROOT)
      end
    end

    { "a_burst_of_launches_gives_the_sums" => %w[exchange_flags exchange_headers end_launch],
      "messages_go_round_a_ring" => %w[await_slot hand_over],
      "each_command_sees_the_one_before" => %w[await_command served] }.each do |test, functions|
      it "finds no race in #{test}" do
        expect(slot_burst(test)).to match([include("#{test} ... ok"), be_success])
      end

      functions.each do |weakened|
        it "finds one there once #{weakened} is weakened" do
          expect(slot_burst(test, weakened:).first).to include("ThreadSanitizer: data race")
        end
      end
    end

    %w[direct ring tree packets].each do |algorithm|
      it "finds no race in #{algorithm}" do
        expect(burst(algorithm)).to match(["[18]\n", "", be_success])
      end
    end

    { "the barriers' release" => %w[direct arrive_and_wait], "the count of a launch's blocks" => %w[direct is_last_block],
      "a flag's acquire" => %w[direct await], "the release of a plan's signal" => %w[ring execute] }.each do |what, (algorithm, weakened)|
      it "finds one once #{what} is weakened" do
        expect(burst(algorithm, weakened:)[1]).to include("ThreadSanitizer: data race")
      end
    end
  end
end
