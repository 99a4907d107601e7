# frozen_string_literal: true

RSpec.describe "Starting several processes" do
  join = "@comm = C::Communicator.from_env(device: :cpu, timeout: 20); roll_call"

  def connect(port, tries = 1000)
    TCPSocket.new("127.0.0.1", port)
  rescue Errno::ECONNREFUSED
    tries.zero? ? raise : sleep(0.01).then { connect(port, tries - 1) }
  end

  # The IPv4 addresses that listen at a port, as the kernel prints them.
  def listeners(port)
    File.readlines("/proc/net/tcp").map(&:split).select { _1[1].end_with?(format(":%04X", port)) && _1[3] == "0A" }.map { _1[1][0, 8] }
  end

  it "takes ranks in any order, and listens only on loopback and only meanwhile" do
    crew = crew_of(3)
    crew.start_waiting(join, on: [2, 0])
    connect(crew.port).close
    expect(listeners(crew.port)).to eq(["0100007F"])
    expect([crew.run(join, on: [1]), crew.outcomes(of: [0, 2]), listeners(crew.port)]).to eq([[6], [6, 6], []])
  end

  it "runs two jobs at once" do
    crews = [crew_of(2), crew_of(3)].each { _1.start(join) }
    expect(crews.map(&:outcomes)).to eq([[3, 3], [6, 6, 6]])
  end

  {
    "Open MPI" => { "OMPI_COMM_WORLD_SIZE" => "2", "OMPI_COMM_WORLD_LOCAL_SIZE" => "2", "PMIX_NAMESPACE" => "job #{Process.pid}",
                    rank: "OMPI_COMM_WORLD_RANK" },
    "Slurm" => { "SLURM_STEP_NUM_TASKS" => "2", "SLURM_STEP_NUM_NODES" => "1", "SLURM_JOB_ID" => Process.pid.to_s, "SLURM_STEP_ID" => "0",
                 rank: "SLURM_PROCID" },
    "Slurm, and an exported WORLD_SIZE" => { "WORLD_SIZE" => "2", "SLURM_STEP_NUM_TASKS" => "2", "SLURM_STEP_NUM_NODES" => "1",
                                             "SLURM_JOB_ID" => Process.pid.to_s, "SLURM_STEP_ID" => "1", rank: "SLURM_PROCID" },
    "MPICH and Intel MPI" => { "PMI_SIZE" => "2", "MPI_LOCALNRANKS" => "2", rank: "PMI_RANK" }
  }.each do |launcher, variables|
    it "needs no master address with the variables of #{launcher}" do
      env = { "RANK" => nil, "WORLD_SIZE" => nil, "MASTER_ADDR" => nil, "MASTER_PORT" => nil, **variables.except(:rank) }
      crew = crew_of(2, env:) { { variables[:rank] => _1.to_s } }
      expect(crew.run("C::Communicator.from_env(device: :cpu, timeout: 20).then { _1.all_gather_object(_1.rank) }")).to all(eq([0, 1]))
    end
  end

  [
    { "PMIX_RANK" => "0" }, { "PMIX_RANK" => "1", "WORLD_SIZE" => "1" }, { "PALS_RANKID" => "0" }, { "PBS_VNODENUM" => "1" },
    { "FLUX_JOB_SIZE" => "2", "FLUX_TASK_RANK" => "0" }, { "AWS_BATCH_JOB_NUM_NODES" => "2" }, { "PMI_RANK" => "1" },
    { "JSM_NAMESPACE_SIZE" => "4", "SLURM_STEP_NUM_TASKS" => "1", "SLURM_PROCID" => "0" },
    { "WORLD_SIZE" => "1", "SLURM_STEP_NUM_TASKS" => "4", "SLURM_PROCID" => "0" }, { "LOCAL_WORLD_SIZE" => "4", "LOCAL_RANK" => "0" },
    { "NNODES" => "2", "NODE_RANK" => "0" }, { "GROUP_RANK" => "1" }, { "LSF_PM_TASKID" => "2" }, { "DMLC_NUM_WORKER" => "2" }
  ].each do |variables|
    it "is not a world of one with #{variables}" do
      with_env(variables) { expect { C::Communicator.from_env(device: :cpu) }.to raise_error(ArgumentError, /\A#{variables.keys.first} is/) }
    end
  end

  [
    { "PMIX_RANK" => "3", "RANK" => "0", "WORLD_SIZE" => "1" }, { "FLUX_JOB_SIZE" => "1", "FLUX_TASK_RANK" => "0" },
    { "PMIX_RANK" => "0", "SLURM_STEP_NUM_TASKS" => "1", "SLURM_PROCID" => "0" }
  ].each do |variables|
    it("is a world of one with #{variables}") { with_env(variables) { expect(C::Communicator.from_env(device: :cpu).size).to eq(1) } }
  end

  it "keeps off the port of torchrun's agent, and lets its count of restarts differ" do
    TCPServer.open("127.0.0.1", 0) do |agent|
      env = { "MASTER_PORT" => agent.addr[1].to_s, "TORCHELASTIC_USE_AGENT_STORE" => "True", "TORCHELASTIC_RUN_ID" => "none",
              "LOCAL_WORLD_SIZE" => "2" }
      expect(crew_of(2, env:) { { "TORCHELASTIC_RESTART_COUNT" => _1.to_s } }.run(join)).to eq([3, 3])
    end
  end

  { "mpirun" => %w[--allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo -np 3],
    "torchrun" => %w[--master-addr 127.0.0.1 --master-port PORT --nproc-per-node 3 --no-python] }.each do |program, flags|
    it "works under the real #{program}", :slow do
      skip "needs #{program}" unless ENV.fetch("PATH").split(":").any? { File.executable?(File.join(_1, program)) }
      port = Crew.reserve_port.then { |socket| socket.local_address.ip_port.tap { socket.close } }
      script = "comm = Ignis::Collective::Communicator.from_env; print comm.all_reduce(comm.buffers([[comm.rank + 1]]))[0].to_a.inspect + $/"
      command = [RbConfig.ruby, "-I#{ROOT}/lib", "-rignis-collective", "-e", script]
      out, err, = Open3.capture3(program, *flags.map { _1.sub("PORT", port.to_s) }, *command)
      expect(out).to eq("[6.0]\n" * 3), err
    end
  end

  {
    { "WORLD_SIZE" => "two" } => /WORLD_SIZE is "two"/, { "WORLD_SIZE" => "0" } => /WORLD_SIZE is 0/,
    { "RANK" => "2" } => /RANK is 2.*WORLD_SIZE is 2/, { "RANK" => nil } => /RANK is not set/,
    { "WORLD_SIZE" => nil } => /WORLD_SIZE is not set/, { "LOCAL_WORLD_SIZE" => "3" } => /LOCAL_WORLD_SIZE is 3/,
    { "LOCAL_RANK" => "1", "LOCAL_WORLD_SIZE" => "1" } => /LOCAL_RANK is 1.*LOCAL_WORLD_SIZE is 1/,
    { "MASTER_PORT" => "70000" } => /MASTER_PORT is 70000/, { "MASTER_ADDR" => nil } => /MASTER_ADDR/,
    { "WORLD_SIZE" => "1025" } => /up to 1024 ranks/, { "IGNIS_MASTER" => "here" } => /HOST:PORT.*"here"/,
    { "IGNIS_MASTER" => "here:70000" } => /port from 1 to 65535/, { "MASTER_ADDR" => "http://a" } => /not a host's name/,
    { "MASTER_ADDR" => "\xFF" } => /HOST:PORT/, { "RANK" => "\xFF" } => /not a whole number/
  }.each do |variables, message|
    it "names the fault in #{variables}" do
      with_env("RANK" => "1", "WORLD_SIZE" => "2", "MASTER_ADDR" => "127.0.0.1", "MASTER_PORT" => "1", **variables) do
        expect { C::Communicator.from_env(device: :cpu, timeout: 1) }.to raise_error(ArgumentError, message)
      end
    end
  end

  it "is a world of one in a Slurm batch script" do
    with_env("SLURM_PROCID" => "0", "SLURM_NTASKS" => "4") { expect(C::Communicator.from_env(device: :cpu).size).to eq(1) }
  end

  { "rank 1 claimed twice" => ["ENV['RANK'] = '1' if rank == 2", /Rank 1 is claimed twice/],
    "rank 0 claimed twice" => ["ENV['RANK'] = '0' if rank == 2", /Rank 0 is claimed twice/],
    "another world size" => ["ENV['WORLD_SIZE'] = '4' if rank == 2", /Rank 2 has world_size 4.*rank 0 has 3/],
    "another version" => ["C.send(:remove_const, :VERSION).then { C::VERSION = '9.9' } if rank == 2", /Rank 2 runs version 9\.9.*#{C::VERSION}/o],
    "another setting" => ["ENV['IGNIS_ISOLATE'] = 'contexts' if rank == 2", /IGNIS_ISOLATE.*contexts for rank 2/] }.each do |fault, (change, message)|
    it "names #{fault} in every process" do
      crew = crew_of(3).tap { _1.run(change) }
      crew.start_waiting(join, on: [0, 1])
      expect(crew.try(join, on: [2]) + crew.outcomes(of: [0, 1])).to all(have_raised("MismatchError", message))
    end
  end

  it "names a port in use" do
    TCPServer.open("127.0.0.1", 0) do |server|
      Thread.new { 2.times { server.accept.write("HTTP/1.1 400 Bad Request\r\n\r\n") } }
      expect(crew_of(2, env: { "MASTER_PORT" => server.addr[1].to_s }).try(join)).to all(have_raised("TransportError", /:#{server.addr[1]}.*in use/))
    end
  end

  it "names the ranks that never come" do
    crew = crew_of(4).tap { _1.run("nil") }
    expect(crew.try("open_communicator(timeout: 1)", on: [0, 2])).to all(have_raised("TimeoutError", ranks: [1, 3]))
    expect(crew.try("open_communicator(timeout: 0.2)", on: [1])).to all(have_raised("TimeoutError", ranks: [0]))
  end

  context "when rank 0 is stopped after it has let in rank 1, whose timeout is 2 s" do
    let(:crew) { crew_of(3).tap { _1.run("nil") } }

    before do
      crew.start_waiting(join, on: [0])
      crew.start_waiting("@comm = open_communicator(timeout: 2); roll_call", on: [1])
      sleep(0.5).then { crew.signal("STOP", 0) }
    end

    it "names rank 0 if that lasts longer than the timeout, and not a rank that it has failed to let in" do
      crew.start("open_communicator(timeout: 1)", on: [2])
      expect(crew.outcomes(of: [1, 2])).to all(have_raised("TimeoutError", ranks: [0]))
      crew.signal("CONT", 0)
      expect(crew.outcomes(of: [0])).to all(have_raised("TimeoutError", ranks: [0]))
    end

    it "lets in a rank that has called meanwhile, though the timeout has just passed" do
      crew.start_waiting(join, on: [2])
      sleep(1.6).then { crew.signal("CONT", 0) }
      expect(crew.outcomes).to eq([6, 6, 6]).or all(have_raised("TimeoutError", ranks: [0]))
    end
  end

  [0, 1].each do |short|
    it "names the limit if rank #{short} has too few file descriptors, however few" do
      crew = crew_of(3).tap { _1.run("open_communicator.destroy!; nil") }
      outcomes = (0..3).flat_map { crew.try("with_spare_descriptors(#{_1}) { open_communicator(timeout: 2) }", on: [short]) }
      expect(outcomes).to all(have_raised("TransportError", /`ulimit -n` is \d+/))
    end
  end

  { 0 => "TransportError", 1 => "DeviceError", 2 => "TransportError" }.each do |spare, error|
    it "names the limit if a process's first start finds #{spare} of the file descriptors that it needs" do
      outcomes = crew_of(2).try("with_spare_descriptors(#{spare}) { open_communicator(timeout: 2) }", on: [1])
      expect(outcomes).to all(have_raised(error, /Too many open files.*`ulimit -n`/))
    end
  end

  it "names a rank that dies while the others wait, and lets Timeout end that wait" do
    crew = crew_of(4).tap { _1.run("nil") }
    expect(crew.try("Timeout.timeout(0.1) { #{join} }", on: [1])).to all(have_raised("Timeout::Error"))
    crew.start_waiting(join, on: [0, 1, 2])
    killed = crew.signal("KILL", 2)
    expect(crew.outcomes(of: [0, 1])).to all(have_raised("PeerLostError", ranks: [2], time: be < killed + 1))
  end

  # Yields a crew of three while rank 1 gets no answer to that message, and returns it.
  # A rank sends a hello, its proof, and then one message a round.
  def holding_up_rank1(message, code)
    TCPServer.open("127.0.0.1", 0) do |relay|
      crew = crew_of(3) { _1 == 1 ? { "MASTER_PORT" => relay.addr[1].to_s } : {} }.tap { _1.start(code) }
      slow = relay.accept
      master = connect(crew.port)
      gate = Mutex.new
      Thread.new { gate.synchronize { slow.write(master.readpartial(9999)) } until master.eof? }.report_on_exception = false
      (message - 1).times { master.write(slow.readpartial(9999)) }
      slow.wait_readable
      gate.synchronize do
        master.write(slow.readpartial(9999))
        sleep 0.2
        yield crew
      end
      crew
    end
  end

  { "first" => 3, "second" => 4, "third" => 5 }.each do |round, message|
    it "names the rank that died to one that is held up in the #{round} round, though rank 0 has ended too by then" do
      survivors = holding_up_rank1(message, join) do |crew|
        crew.signal("KILL", 2)
        expect(crew.outcomes(of: [0])).to all(have_raised("PeerLostError", ranks: [2]))
        crew.signal("KILL", 0).then { sleep 0.1 }
      end
      expect(survivors.outcomes(of: [1])).to all(have_raised("PeerLostError", ranks: [2]))
    end
  end

  it "does not advise a shrink when a rank dies after the last round, since there is no communicator yet" do
    survivors = holding_up_rank1(5, join) { _1.signal("KILL", 1) }
    expect(survivors.outcomes(of: [0, 2])).to all(have_raised("PeerLostError", /(has ended\.|during the start)\z/, ranks: [1]))
  end

  it "keeps out a process without the token, and goes on" do
    crew = crew_of(2, env: { "IGNIS_TOKEN" => "sesame" })
    crew.start(join, on: [0])
    outcomes = Dir.mktmpdir do |home|
      [nil, "wrong"].flat_map { crew.try("ENV.update('HOME' => #{home.inspect}, 'IGNIS_TOKEN' => #{_1.inspect}); #{join}", on: [1]) }
    end
    expect(outcomes).to all(have_raised("CommunicatorError", /IGNIS_TOKEN/))
    expect(crew.run("ENV['IGNIS_TOKEN'] = 'sesame'; #{join}", on: [1]) + crew.outcomes(of: [0])).to eq([3, 3])
  end

  it "never sends the token" do
    TCPServer.open("127.0.0.1", 0) do |relay|
      crew = crew_of(2, env: { "IGNIS_TOKEN" => "open sesame" }) { _1.zero? ? {} : { "MASTER_PORT" => relay.addr[1].to_s } }
      crew.start(join)
      copies = [relay.accept, connect(crew.port)].permutation.map do |from, to|
        Thread.new { "".b.tap { |seen| seen << from.readpartial(9999).tap { to.write(_1) } until from.eof? } }
      end
      expect([crew.outcomes, copies.map(&:value)]).to match([[3, 3], all(satisfy { _1.size > 50 && !_1.include?("sesame") })])
    end
  end

  it "is not held up by stray, silent or oversized connections" do
    crew = crew_of(2)
    crew.start(join, on: [0])
    strays = (["", "GET / HTTP/1.0\r\n\r\n", "IGNS\xFF\xFF\xFF\x7F", "IGNS\x02\0\0\0\x09\x09", "IGNS\x40\0\0\0"] * 40).map do |bytes|
      connect(crew.port).tap { _1.write(bytes) }
    end
    expect(crew.run(join, on: [1]) + crew.outcomes(of: [0])).to eq([3, 3])
  ensure
    strays&.each(&:close)
  end

  it "shares no memory with another user's process, but treats it as another host", :hosts do
    skip "needs to be root" unless Process.uid.zero?
    # UCX is loaded first, since it may lie where only root can read it.
    crew = crew_of(2).tap { _1.run("C.const_get(:Native).ucx; Process::Sys.setuid(65_534) if rank == 1") }
    expect(crew.run("[(#{join}), comm.explain(:all_reduce, bytes: 8)[:transports]]")).to all(eq([3, [:ucx]]))
  end
end
