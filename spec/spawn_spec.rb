# frozen_string_literal: true

RSpec.describe "Ignis::Collective.spawn", :slow do
  # In a process of its own, since this one may have started CUDA.
  def lines_of(source)
    ending = "at_exit { Process.wait(-1, Process::WNOHANG).then { puts 'a child is left' } rescue nil }"
    script_output("require 'ignis-collective'; C = Ignis::Collective; #{ending}\n#{source}").lines(chomp: true)
  end

  it "returns the ranks' values in order, however long" do
    expect(lines_of(<<~RUBY)).to eq(["[[0, 0, 6], [1, 1, 6], [2, 2, 6], [3, 3, 6]]", "[5000000, 5000000]", "[1]"])
      p C.spawn(4, device: :cpu) { |comm| [comm.rank, comm.local_rank, comm.all_reduce_value(comm.rank)] }
      p C.spawn(2, device: :cpu) { "x" * 5_000_000 }.map(&:size)
      p C.spawn(1, device: :cpu, &:size)
    RUBY
  end

  it "starts a job of its own in a process that has come to join another" do
    expect(lines_of("ENV['IGNIS_JOIN'] = '1'; p C.spawn(2, device: :cpu, timeout: 5, &:size)")).to eq(["[2, 2]"])
  end

  it "writes buffered output once, and runs no at_exit block in a child" do
    expect(lines_of('at_exit { puts "end" }; puts "start"; C.spawn(2, device: :cpu) { puts "rank" }')).to eq(%w[start rank rank end])
  end

  it "raises the first error with its class, backtrace and rank, whatever the others do" do
    expect(lines_of(<<~RUBY)).to eq(['[KeyError, "no such key (on rank 1)", 1, true]'])
      def fail_here = raise(KeyError, "no such key")
      begin
        C.spawn(4, device: :cpu) { |comm| [-> { comm.barrier }, -> { fail_here }, -> { sleep }, -> { trap("TERM", "IGNORE").then { sleep } }][comm.rank].call }
      rescue KeyError => e
        p [e.class, e.message, e.rank, e.backtrace.first.include?("fail_here")]
      end
    RUBY
  end

  { "an error that cannot be dumped" => ["raise Class.new(IOError), 'odd'", /IOError odd \(on rank 1\)/],
    "an error that is no StandardError" => ["raise NotImplementedError, 'later'", /NotImplementedError later/],
    "a value that cannot be dumped" => ["comm.barrier.then { proc {} }", /TypeError .* must return what Marshal can dump/],
    "a kill" => ["Process.kill(:KILL, $$)", /Error .* without a result: .*SIGKILL.*on rank 1/],
    "a break" => ["break", /Error .* by next, not by return or break/],
    "an exit" => ["exit 3", /Error .* exit with status 3/] }.each do |name, (code, message)|
    it "reports #{name}" do
      expect(lines_of(<<~RUBY)).to match([message])
        begin
          C.spawn(2, device: :cpu) { |comm| comm.rank == 1 ? (#{code}) : comm.barrier }
        rescue Exception => e
          puts "\#{e.class} \#{e.message}"
        end
      RUBY
    end
  end

  it "ends its children when the caller is interrupted" do
    expect(lines_of("require 'timeout'; Timeout.timeout(0.3) { C.spawn(2, device: :cpu) { sleep } } rescue p $!.class")).to eq(["Timeout::Error"])
  end

  it "ignores the launcher that has started the caller" do
    code = "ENV.update('RANK' => '5', 'WORLD_SIZE' => '8', 'MASTER_ADDR' => '127.0.0.1', 'MASTER_PORT' => '1'); p C.spawn(2, device: :cpu, &:size)"
    expect(lines_of(code)).to eq(["[2, 2]"])
  end

  it "refuses a bad count and a missing block", :bad_input do
    expect { C.spawn(0) { nil } }.to raise_error(ArgumentError, /from 1 to 1024 ranks/)
    expect { C.spawn(2) }.to raise_error(ArgumentError, /needs a block/)
  end

  it "works after Torch has used several threads", needs: :torch do
    expect(lines_of(<<~RUBY)).to eq(["[2000000.0, 2000000.0]"])
      ENV["OMP_NUM_THREADS"] = "2"
      require "torch"
      Torch.ones(1_000_000).mul(2).sum
      p C.spawn(2, device: :cpu) { Torch.ones(1_000_000).mul(2).sum.item }
    RUBY
  end

  it "gives each rank a GPU, and refuses once CUDA has started", gpus: 1 do
    expect(lines_of(<<~RUBY)).to match(["[[3.0], [3.0]]", /DeviceError.* does not survive a fork/])
      p C.spawn(2) { |comm| comm.all_reduce(C::Buffer.from([comm.rank + 1], device: comm.gpu_ids.fetch(0))).to_a }
      C.gpu_count
      C.spawn(2) { nil } rescue p $!
    RUBY
  end
end
