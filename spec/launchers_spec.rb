# frozen_string_literal: true

# `rake launchers:check` fetches the launchers, and runs this in namespaces that have only loopback.
RSpec.describe "Real launchers", :release, :slow do
  include_context "with launchers"

  let(:master) { { "MASTER_ADDR" => "127.0.0.1", "MASTER_PORT" => port.to_s } }
  let(:roll_call) { script(<<~RUBY) }
    ENV["IGNIS_HOST_ID"] ||= ENV["SLURMD_NODENAME"]
    print "\#{comm.rank} of \#{comm.all_reduce_value(1)}\\n"
  RUBY
  let(:token_file) { File.join(home, ".ignis-collective/token") }

  def have_ranks(count) = satisfy { |output, status| status.zero? && output.lines.sort == Array.new(count) { "#{_1} of #{count}\n" } }

  # Rank 0 of one launch and rank 1 of another come to the same port.
  def crossed_ranks
    script(<<~RUBY)
      own = ENV["SLURM_PROCID"] || ENV["PMI_RANK"]
      exit unless own == ENV["SPEC_RANK"]
      Thread.new { await("refused"); exit!(0) } if own == "0"
      puts((comm.all_reduce_value(1) rescue $!.message))
      mark("refused")
    RUBY
  end

  describe "srun", if: ENV.key?("SPEC_SLURM") do
    # rubocop:disable RSpec/BeforeAfterAll, RSpec/InstanceVariable
    before(:context) { @slurm = Slurm.new(ENV.fetch("SPEC_SLURM")) }
    after(:context) { @slurm&.close }

    def slurm(name, *arguments, env: {}) = start(@slurm.program(name), *arguments, env: @slurm.env.merge(env))
    # rubocop:enable RSpec/BeforeAfterAll, RSpec/InstanceVariable

    def srun(flags, *command, env: {}) = slurm("srun", "--quiet", *flags.split, *command, env:)

    it "needs neither an address nor a token on one node, also with PMI's variables or WORLD_SIZE" do
      [["", {}], ["--mpi=pmi2", {}], ["", { "WORLD_SIZE" => "3" }]].each do |flags, env|
        expect(srun("-N1 -n3 #{flags}", RbConfig.ruby, roll_call, env:).result).to have_ranks(3)
      end
      expect(Dir.children(home)).to be_empty
    end

    it "joins two nodes through the token file" do
      expect(srun("-N2 -n4", RbConfig.ruby, roll_call, env: master).result).to have_ranks(4)
      expect(File.stat(token_file).mode & 0o777).to eq(0o600)
    end

    it "starts a launcher on each node" do
      command = [*run_command, *"--nnodes 2 -n 2 --rdzv-endpoint localhost:#{port}".split, roll_call]
      expect(srun("-N2 -n2", *command).result).to have_ranks(4)
    end

    it "keeps two launches of one command apart" do
      path = crossed_ranks
      jobs = %w[0 1].map { srun("-N1 -n2", RbConfig.ruby, path, env: { **master, "SPEC_RANK" => _1 }) }
      expect(jobs.map(&:result)).to match([["", 0], [/another job/, 0]])
    end

    it "lets a rank save its work when Slurm signals both it and its launcher" do
      job = srun("-N1 -n1 --job-name saver", *run_command, "-n", "2", script(<<~RUBY))
        begin
          comm.barrier
          mark("training")
          sleep
        ensure
          (sleep 1; mark("saved")) if rank.zero?
        end
      RUBY
      await("training")
      slurm("scancel", "--signal=TERM", "--name=saver").result
      expect([job.result.first, marked?("saved")]).to match([satisfy { !_1.include?("failed") }, true])
    end
  end

  describe "MPICH's mpiexec", if: ENV.key?("SPEC_MPICH") do
    def mpiexec(flags, *command, env: {}) = start(ENV.fetch("SPEC_MPICH"), "-launcher", "fork", *flags.split, *command, env:)
    def two_hosts = "-hosts localhost,127.0.0.2"

    it "needs neither an address nor a token on one host, also through a shell, for two jobs at once" do
      jobs = [2, 3].map { mpiexec("-n #{_1}", "sh", "-c", '"$@"; exit $?', "sh", RbConfig.ruby, roll_call) }
      expect([*jobs.map(&:result), Dir.children(home)]).to match([have_ranks(2), have_ranks(3), []])
    end

    it "joins two hosts whose commands differ" do
      job = mpiexec("#{two_hosts} -n 2", RbConfig.ruby, roll_call, ":", "-n", "2", RbConfig.ruby, roll_call, "more", env: master)
      expect([job.result, File.exist?(token_file)]).to match([have_ranks(4), true])
    end

    it "keeps two launches of one command apart" do
      path = crossed_ranks
      jobs = %w[0 1].map { mpiexec("#{two_hosts} -n 2", RbConfig.ruby, path, env: { **master, "SPEC_RANK" => _1 }) }
      expect(jobs.map(&:result)).to match([["", 0], [/another job/, 0]])
    end

    it "raises in every process where it gives no ranks" do
      output, = mpiexec("-pmi-port -n 2", RbConfig.ruby, script("puts((comm.size rescue $!.class))")).result
      expect(output).to eq("ArgumentError\n" * 2)
    end
  end

  describe "two torchrun agents", if: ENV.key?("SPEC_TORCHRUN") do
    # The block gives an agent's own flags and command.
    def agents
      Array.new(2) do |node|
        flags = %w[--nnodes 2 --nproc-per-node 1 --local-addr 127.0.0.1 --no-python]
        start(ENV.fetch("SPEC_TORCHRUN"), *flags, *yield(node), env: { "IGNIS_HOST_ID" => node.to_s, "OMP_NUM_THREADS" => "1" })
      end
    end

    # Only the agent whose rank has failed counts the restart.
    it "restart a job, though their counts of restarts differ" do
      path = script(<<~RUBY)
        is_first_try = !File.exist?(File.join(__dir__, "failed"))
        comm.barrier
        (mark("failed"); exit!(3)) if is_first_try && rank == 1
        sleep if is_first_try
        puts "sum \#{comm.all_reduce_value(1)} after \#{ENV["TORCHELASTIC_RESTART_COUNT"]} restarts"
      RUBY
      results = agents { %w[--max-restarts 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:29400] + [RbConfig.ruby, path] }.map(&:result)
      expect(results.map { |output, status| [output[/^sum.*/] || output, status] })
        .to contain_exactly(["sum 2 after 0 restarts", 0], ["sum 2 after 1 restarts", 0])
    end

    it "do not merge two jobs that they have taken for one" do
      path = script(<<~RUBY)
        Thread.new { await("refused"); exit!(0) } if rank.zero?
        puts((comm.all_reduce_value(1) rescue $!.message))
        mark("refused")
      RUBY
      results = agents { ["--node-rank", _1, "--master-addr", "127.0.0.1", RbConfig.ruby, path, "--seed", _1] }.map(&:result)
      expect(results.last).to match([/another job/, 0])
    end
  end
end
