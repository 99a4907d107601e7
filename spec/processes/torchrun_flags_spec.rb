# frozen_string_literal: true

require "etc"

RSpec.describe "ignis-collective run with torchrun's flags" do
  include Command
  include_context "with launchers"

  # Each rank's values of those variables, from a job in this process.
  def variables(flags, *names)
    File.write(program = File.join(folder, "a program;"), "#!/bin/sh\necho #{names.map { "$#{_1}" }.join(" ")}\n", perm: 0o755)
    out, err = Array.new(2) { StringIO.new }
    status = C::CLI.run(["run", *flags.split, "--no-ruby", program], out:, err:)
    status.zero? ? out.string.lines(chomp: true).sort : raise(err.string)
  end

  it "takes --standalone and its companions" do
    flags = "--standalone --nnodes=1:1 --nproc_per_node=2 --rdzv_backend c10d --rdzv_endpoint elsewhere:1 --rdzv_id 7 --role trainer " \
            "--rdzv-conf join_timeout=9,read_timeout=9 --monitor-interval 5 --start_method spawn --local-addr x --max_restarts 2 -r 0 --no_python"
    expect(variables(flags, *%w[RANK MASTER_ADDR TORCHELASTIC_RUN_ID ROLE_NAME])).to eq(["0 127.0.0.1 7 trainer", "1 127.0.0.1 7 trainer"])
  end

  it "takes a port alone, an endpoint, and port 0 for a free one" do
    places = ["--master-port #{port}", "--rdzv-endpoint localhost:#{port}", "--rdzv-endpoint=localhost:0"]
    expect(places.flat_map { variables(_1, "MASTER_ADDR", "MASTER_PORT") })
      .to match(["127.0.0.1 #{port}", "localhost #{port}", /\A127\.0\.0\.1 [1-9]\d+\z/])
  end

  it "starts a rank a core or a GPU" do
    cores = [Etc.nprocessors, 1024].min
    expect(%w[cpu auto].map { variables("--nproc-per-node #{_1}", "RANK").size }).to eq([cores, C.gpu_count.nonzero? || cores])
  end

  it("starts a rank on each GPU", gpus: 1) { expect(variables("-n gpu", "RANK").size).to eq(C.gpu_count) }

  it "refuses -n gpu with no GPU" do
    expect(start_run("-n", "gpu", "--no-ruby", "true", env: { "CUDA_VISIBLE_DEVICES" => "" }).result).to match([/has no GPU/, 2])
  end

  it "shows only some ranks' output, and reads torchrun's variables for flags" do
    expect(with_env("PET_NPROC_PER_NODE" => "3") { variables("--local-ranks-filter 0,2 --tee 3", "RANK") }).to eq(["[0] 0", "[2] 2"])
  end

  it "numbers nodes that all have the same command" do
    flags = "--nnodes 3 -n 2 --rdzv-backend c10d --rdzv-id 1 --rdzv-endpoint localhost:#{port} --no-ruby sh -c".split
    nodes = Array.new(3) { start_run(*flags, 'echo "$GROUP_RANK $RANK $WORLD_SIZE"') }.each(&:result)
    expect(nodes.map { _1.lines.sort }).to match_array(Array.new(3) { |node| Array.new(2) { "#{node} #{(2 * node) + _1} 6" } })
  end

  it "blames the right rank of a Ruby program under --no-ruby" do
    path = script("comm.barrier; rank == 1 ? (comm.destroy!; sleep 0.3; exit 9) : comm.barrier")
    expect(start_run("-n", 2, "--no-ruby", RbConfig.ruby, path).result).to match([/rank 1 failed first/, 9])
  end

  { "-n some" => /or gpu, cpu or auto/, "--standalone --nnodes 2" => /for one node/, "--rdzv-backend etcd" => /c10d or static/,
    "--nnodes 2 --rdzv-endpoint a:0" => /HOST:PORT/, "--rdzv-conf x" => /KEY=VALUE/, "--log-dir x" => /no log files/, "--job=" => /not empty/,
    "--grace -1" => /number of seconds/, "--console 1" => /ranks are 0 to 0/,
    "--no-ruby no-such-program" => /no executable/ }.each do |flags, message|
    it("refuses #{flags}") { expect(run("run #{flags} #{__FILE__}")).to match([2, "", message]) }
  end
end
