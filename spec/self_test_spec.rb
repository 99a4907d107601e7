# frozen_string_literal: true

# spec/stand_in/self_test.rb has the faults that it must find.
RSpec.describe "IGNIS_SELF_TEST" do
  def tested(processes, **env) = crew_of(processes, env: { "IGNIS_SELF_TEST" => "on", **env })

  it "refuses an unknown value" do
    expect { communicator(2, env: { "IGNIS_SELF_TEST" => "yes" }) }.to raise_error(ArgumentError, /IGNIS_SELF_TEST is "yes"/)
  end

  Helpers::MODES.each do |mode|
    it "passes in one process with #{mode.name}", mode.metadata do
      comm = communicator(3, env: { "IGNIS_SELF_TEST" => "on" })
      expect([comm.stats[:calls], comm.explain(:all_reduce, bytes: 8)[:failed_tests]]).to eq([0, nil])
      expect(values(comm.all_reduce(comm.buffers(rows(3, 259))))).to all(eq(sum_of(rows(3, 259))))
    end
  end

  Helpers::PROCESS_MODES.each do |mode|
    it "passes between processes with #{mode.name}, also in a split", **mode.metadata, slow: true do
      code = "[comm.stats[:calls], comm.explain(:all_reduce, bytes: 8)[:failed_tests], roll_call, roll_call(comm.split(color: rank % 2))]"
      expect(tested(4).run(code)).to eq([[0, nil, 10, 4], [0, nil, 10, 6]] * 2)
    end
  end

  [Helpers::MODES.first, Helpers::A_GPU_EACH].each do |mode|
    it "leaves nothing in the log or the trace with #{mode.name}", **mode.metadata, slow: true do
      seen = %w[on off].map do |wish|
        Dir.mktmpdir do |folder|
          File.write(script = File.join(folder, "job.rb"), <<~RUBY)
            require "ignis-collective"
            C = Ignis::Collective
            C::Communicator.from_env(device: #{mode.gpus.zero? ? ":cpu" : ":cuda"}) do |comm|
              comm.all_reduce(C::Buffer.zeros(259, device: comm.device), algorithm: :direct)
            end
          RUBY
          env = { "IGNIS_SELF_TEST" => wish, "IGNIS_LOG" => "debug", "IGNIS_TRACE" => File.join(folder, "trace.json") }
          log = ruby(File.join(ROOT, "exe/ignis-collective"), "run", "-n", "2", script, env:)[1]
          [log.lines.sort, File.read(env["IGNIS_TRACE"]).scan(/"name":"(all_reduce|waiting for other processes)"/).flatten.tally]
        end
      end
      expect(seen.first).to eq(seen.last).and match([include(/all_reduce of 1036 bytes/), include("all_reduce" => 2)])
    end
  end

  it "is not counted among the calls that a timeout lists", :slow do
    crew = tested(2).tap { _1.run("comm.barrier") }
    expect(crew.try("comm.barrier(timeout: 0.2)", on: [0])).to all(have_raised("TimeoutError", /rank 0: barrier #2; rank 1: barrier #1/))
  end
end
