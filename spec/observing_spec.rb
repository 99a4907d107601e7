# frozen_string_literal: true

require "json"

RSpec.describe "Seeing what happens" do
  describe "stats" do
    let(:comm) { communicator(2) }

    it "counts the calls that succeed and their bytes, by kind, until they are reset", :bad_input do
      tensors = comm.buffers(rows(2, 10))
      comm.all_reduce(comm.all_reduce(tensors), async: true).wait
      comm.send(tensors.first, dest_rank: 1)
      comm.recv(tensors.last, src_rank: 0, dst_rank: 1)
      comm.barrier
      expect { comm.all_reduce([tensors.first] * 2) }.to raise_error(ArgumentError)
      expect(comm.tap(&:destroy!).stats).to include(calls: 5, bytes: 240)
      expect(comm.stats[:by_call].transform_values { _1.values_at(:calls, :bytes) })
        .to eq(all_reduce: [2, 160], send: [1, 40], recv: [1, 40], barrier: [1, 0])
      expect(comm.tap(&:reset_stats).stats).to eq(calls: 0, bytes: 0, seconds: 0.0, by_call: {})
    end

    it "counts the time that a clock shows, waits included" do
      crew = standing_crew(3).tap { _1.run("comm.barrier; comm.reset_stats") }
      crew.start_waiting("start = now; roll_call; [comm.stats[:seconds], now - start]", on: [0, 1])
      crew.run("sleep 0.3; roll_call", on: [2])
      expect(crew.outcomes(of: [0, 1])).to all(satisfy { |counted, clocked| counted.between?(0.5 * clocked, 1.01 * clocked) })
    end
  end

  describe "IGNIS_LOG" do
    def log_of(level, ranks = mode.ranks(2))
      ruby("-e", <<~RUBY, env: mode.env.merge("IGNIS_LOG" => level))[1].lines(chomp: true)
        require "ignis-collective"
        comm = Ignis::Collective::Communicator.open(**#{ranks})
        3.times { comm.all_reduce(comm.buffers([[1, 2], [3, 4]])) }
        comm.broadcast!(comm.buffers([[1], [2]]), algorithm: :ring)
      RUBY
    end

    Helpers::MODES.zip(%w[host_memory host_staged device_memory p2p host_staged]).first(5).each do |mode, transport|
      it "says once what was chosen and why, with #{mode.name}", mode.metadata do
        expect(log_of("INFO")).to match([/\Aignis-collective, rank 0: 2 ranks in 1 process, on /, /transport :#{transport}, .* because \w+/,
                                         /all_reduce of 8 bytes \(float32, :sum\): algorithm :direct over :#{transport}, because all ranks share/,
                                         /broadcast of 4 bytes: algorithm :ring over :#{transport}, because the call asks for it/])
      end
    end

    it "says nothing when it is off, and every call at debug" do
      expect([log_of(nil), log_of("off"), log_of("debug").grep(/: all_reduce \{/).size]).to eq([[], [], 3])
    end

    it "says what happens to tensors between processes" do
      script = 'require "ignis-collective"; comm = Ignis::Collective::Communicator.from_env(device: :cpu)
                [8, 1 << 20].each { comm.all_reduce("a" * _1) }'
      Dir.mktmpdir do |folder|
        File.write(path = File.join(folder, "job.rb"), script)
        log = ruby(File.join(ROOT, "exe/ignis-collective"), "run", "-n", "2", path, env: { "IGNIS_LOG" => "info" })[1]
        expect(log.lines.grep(/rank 1: /)).to match([/2 processes/, /:shared_memory.*one node/, /8 bytes.*travel with/, /1048576 bytes.*are staged/])
      end
    end

    it "refuses an unknown level", :bad_input do
      expect { communicator(1, env: { "IGNIS_LOG" => "loud" }) }.to raise_error(ArgumentError, /IGNIS_LOG is "loud"/)
    end
  end

  describe "IGNIS_TRACE" do
    let(:folder) { Dir.mktmpdir }
    let(:path) { File.join(folder, "trace.json") }

    after { FileUtils.remove_entry(folder) }

    # Each track's name, with its slices in order.
    def tracks
      events = JSON.parse(File.read(path), symbolize_names: true).fetch(:traceEvents)
      events.group_by { _1.values_at(:pid, :tid) }.values.to_h do |own|
        [own.find { _1[:name] == "thread_name" }.dig(:args, :name), own.select { _1[:ph] == "X" }]
      end
    end

    it "has a track a rank, in which a straggler starts late and the others wait" do
      File.write(path, "an older trace, which is longer than none")
      crew = crew_of(3, env: { "IGNIS_TRACE" => path })
      crew.run("comm.barrier")
      crew.start_waiting("roll_call; comm.destroy!", on: [0, 2])
      crew.run("sleep 0.1; roll_call; comm.destroy!", on: [1])
      crew.outcomes(of: [0, 2])
      calls = tracks.sort.to_h.transform_values { |slices| slices.drop_while { _1[:name] != "all_reduce" } }
      expect(calls.values.map(&:first)).to all(include(args: { bytes: 4, dtype: "float32", op: "sum", tensors: 1 }))
      expect(calls.max_by { |_, slices| slices.first[:ts] }.first).to eq("rank 1")
      expect(calls.values_at("rank 0", "rank 2").map(&:last)).to all(include(name: "waiting for other processes", dur: be > 50_000))
    end

    it "is whole JSON with every call, though many processes write much at once and none calls destroy!" do
      crew = crew_of(3, env: { "IGNIS_TRACE" => path })
      crew.start("tensor = buffer([0]); 3000.times { comm.all_reduce(tensor) }; comm.split(color: rank % 2).barrier; comm.barrier; exit")
      expect(crew.everyone.map { crew.status_of(_1) }).to all(be_success)
      expect(tracks.transform_values { |slices| slices.count { _1[:name] == "all_reduce" } })
        .to include("rank 0" => 3000, "rank 1" => 3000, "rank 2" => 3000, "rank 1 of 2, communicator 2" => 0)
    end

    it "keeps the calls of a rank that is killed while it is idle" do
      crew = crew_of(2, env: { "IGNIS_TRACE" => path }).tap { _1.run("roll_call") }
      eventually(within: 20) { File.read(path).scan('"all_reduce"').size == 2 }
      crew.close
      expect(tracks.transform_values { _1.first[:name] }).to eq("rank 0" => "all_reduce", "rank 1" => "all_reduce")
    end

    it "has a track for each local rank, and a failed call at once", :bad_input do
      comm = communicator(2, env: { "IGNIS_TRACE" => path })
      comm.send("abcd".b, src_rank: 1, dest_rank: 0)
      expect { comm.all_reduce(["abcd".b, "".b]) }.to raise_error(ArgumentError)
      expect(tracks.transform_values { |slices| slices.map { _1[:name] } }).to eq("rank 0" => %w[all_reduce], "rank 1" => %w[send all_reduce])
      expect(tracks["rank 0"].first.dig(:args, :error)).to match(/Unequal sizes/)
    end

    it "refuses a file that it cannot write", :bad_input do
      [folder, File.join(folder, "none/trace.json"), File::NULL].each do |bad|
        expect { communicator(1, env: { "IGNIS_TRACE" => bad }) }.to raise_error(ArgumentError, /IGNIS_TRACE is .* cannot be written/)
      end
    end
  end
end
