# frozen_string_literal: true

RSpec.describe "Who may join a job" do
  include_context "with launchers"

  let(:token_file) { File.join(home, ".ignis-collective/token") }
  let(:join) { "open_communicator(timeout: 20).all_reduce_value(1)" }

  def crew_without_token(&) = crew_of(2, env: { "IGNIS_TOKEN" => nil, "HOME" => home }, &)

  def node(rank, *arguments, env: {}) = start_run("--nnodes", 2, "--node-rank", rank, "--master", "127.0.0.1:#{port}", *arguments, env:)

  describe "the token" do
    it "needs no file on one host" do
      expect([crew_without_token.run(join), Dir.children(home)]).to eq([[2, 2], []])
    end

    it "keeps out another user on the same host" do
      skip "needs to be root" unless Process.uid.zero?
      crew = crew_without_token
      crew.start(join, on: [0])
      Dir.mktmpdir do |other_home|
        File.chown(65_534, nil, other_home)
        stranger = "ENV['HOME'] = #{other_home.inspect}; Process::Sys.seteuid(65_534); #{join}"
        expect(crew.try(stranger, on: [1])).to all(have_raised("CommunicatorError", /token is not rank 0's/))
      end
      expect(crew.run("Process::Sys.seteuid(0); #{join}", on: [1]) + crew.outcomes(of: [0])).to eq([2, 2])
    end

    it "is in a private file between hosts, which is to be copied where homes are not shared", :hosts do
      other_file = File.join(new_folder("other"), ".ignis-collective/token")
      crew = crew_without_token { _1.zero? ? {} : { "IGNIS_HOST_ID" => "other", "HOME" => new_folder("other") } }
      crew.start(join, on: [0])
      expect(crew.try(join, on: [1])).to all(have_raised("CommunicatorError", /copy .* to #{other_file}, or set IGNIS_TOKEN/))
      FileUtils.cp(token_file, other_file)
      expect([crew.run(join, on: [1]) + crew.outcomes(of: [0]), File.stat(token_file).mode & 0o777]).to eq([[2, 2], 0o600])
    end

    it "is made once by launchers that share a home, and the ranks' own is new for each run" do
      tokens = Array.new(2) { Array.new(2) { |rank| node(rank, "--no-ruby", "printenv", "IGNIS_TOKEN") }.map(&:result).uniq }
      expect(tokens).to all(match([[/\A\h{32}\n\z/, 0]]))
      expect([[*tokens.map { _1[0][0] }, File.read(token_file)].uniq.size, Dir.children(File.dirname(token_file))]).to eq([3, ["token"]])
    end

    { "is open to other users" => ["secret", 0o644], "is empty" => ["\n", 0o600], "cannot be made" => nil }.each do |fault, (text, mode)|
      it "names a file that #{fault}" do
        if text
          File.write(File.join(new_folder("home/.ignis-collective"), "token"), text).then { File.chmod(mode, token_file) }
        else
          Dir.rmdir(home)
        end
        spread = { "RANK" => "1", "WORLD_SIZE" => "2", "LOCAL_WORLD_SIZE" => "1", "IGNIS_MASTER" => "127.0.0.1:#{port}" }
        with_env("HOME" => home, "IGNIS_TOKEN" => nil, **spread) do
          expect { C::Communicator.from_env(device: :cpu, timeout: 1) }.to raise_error(C::CommunicatorError, /#{token_file} #{fault}.*IGNIS_TOKEN/)
        end
      end
    end
  end

  describe "one user's two jobs" do
    it "are kept apart by run, by their arguments, their scripts' contents and their allocations" do
      own, copy, other = { "a" => "", "b" => "", "c" => "# edited" }.map { |name, text| new_folder(name) && script(text, name: "#{name}/train.rb") }
      first = node(0, own, "x", env: { "SLURM_JOB_ID" => "1" })
      strangers = [node(1, own, "y"), node(1, other, "x"), node(1, own, "x", env: { "SLURM_JOB_ID" => "2" })]
      expect(strangers.map(&:result)).to all(match([/another job.*--job NAME/, 1]))
      expect([node(1, copy, "x").result, first.result]).to all(eq(["", 0]))
    end

    it "are told apart by --job alone, if it is given" do
      path = script("p comm.all_reduce_value(1)")
      first = node(0, "--job", "one", path, "x")
      expect(node(1, "--job", "two", path, "x").result).to match([/another job/, 1])
      expect([node(1, "--job", "one", path, "y").result, first.result]).to all(eq(["2\n", 0]))
    end

    it "are kept apart at an explicit master, where only the rank may differ in the arguments" do
      path = script(<<~RUBY)
        comm = Ignis::Collective::Communicator.open(host_ranks: 1, rank: ARGV[0].to_i, world_size: 2, master: "127.0.0.1:#{port}", timeout: 40)
        p comm.all_reduce_value(1)
      RUBY
      arguments = "--seed 1 --lr 0.0 --decay 1e-0 --log out.0.txt"
      first = start(RbConfig.ruby, path, 0, *arguments.split)
      strangers = [["seed 1", "seed 2"], %w[0.0 0.1], %w[e-0 e-1]].map { start(RbConfig.ruby, path, 1, *arguments.sub(*_1).split) }
      expect(strangers.map(&:result)).to all(match([/another job.*IGNIS_JOB/, 1]))
      expect([start(RbConfig.ruby, path, 1, *arguments.sub("out.0", "out.1").split).result, first.result]).to all(eq(["2\n", 0]))
    end

    it "are kept apart by their launchers' ids, unless IGNIS_JOB makes them one" do
      crew = crew_of(2) { { "TORCHELASTIC_RUN_ID" => "run #{_1}" } }
      crew.start(join, on: [0])
      expect(crew.try(join, on: [1])).to all(have_raised("CommunicatorError", /another job/))
      expect(crew.run("ENV['IGNIS_JOB'] = 'run 0'; #{join}", on: [1]) + crew.outcomes(of: [0])).to eq([2, 2])
    end
  end
end
