# frozen_string_literal: true

# Run by spec/stand_in_spec.rb. The driver starts once, so each example has a process.
RSpec.describe "A driver that does not start" do
  def outcomes(env, *calls)
    script_output(<<~RUBY, env:).lines(chomp: true)
      require "ignis-collective"
      C = Ignis::Collective
      #{calls}.each { |call| puts((eval(call).inspect rescue "\#{$!.class}: \#{$!.message}")) }
    RUBY
  end

  let(:choosers) do
    ["C::Communicator.from_env.device", "C.gpu_count", "C::Stream.new", "C::Communicator.open(gpu_ids: [0])", "C::HealthMonitor.new"]
  end

  {
    "the fabric manager is down" => [{ "STAND_IN_INIT_ERROR" => "802" }, /cuInit failed with error 802/],
    "it is the toolkit's stub" => [{ "STAND_IN_INIT_ERROR" => "34" }, /toolkit's stub/],
    "it is too old" => [{ "STAND_IN_DRIVER_VERSION" => "12020" }, /supports CUDA 12.2, and 12.4/]
  }.each do |cause, (env, message)|
    it "raises, and chooses no CPU, if #{cause}" do
      expect(outcomes(env, *choosers)).to all(match(/\AIgnis::Collective::DeviceError: .*#{message}.*device: :cpu/))
    end

    it "lets a program that asks for the host work, and info say why, if #{cause}" do
      table = "C::DistributedBuffer.new(8, env: C::DistributedEnv.new(C::Communicator.from_env(device: :cpu)), location: :host).view.device"
      expect(outcomes(env, "C::Communicator.from_env(device: :cpu).all_reduce(C::Buffer.from([2])).to_a", table)).to eq(["[2.0]", ":cpu"])
      expect(ruby(File.join(ROOT, "exe/ignis-collective"), "info", env:)).to match([message, "", be_success])
    end
  end

  it "raises if its library is there but cannot be loaded" do
    Dir.mktmpdir do |folder|
      File.write(File.join(folder, "libcuda.so.1"), "")
      expect(outcomes({ "LD_LIBRARY_PATH" => folder }, *choosers)).to all(match(/DeviceError: .*cannot be loaded.*#{folder}/))
    end
  end

  it "is no fault if the driver shows no GPU" do
    expect(outcomes({ "CUDA_VISIBLE_DEVICES" => "" }, *choosers.first(2))).to eq([":cpu", "0"])
  end

  it "raises in a child that is forked after its parent has started it" do
    in_a_child = "Process.wait(fork { puts((C::Communicator.from_env.device rescue $!.message)) }) && nil"
    expect(outcomes({}, "C.gpu_count", in_a_child)).to match(["8", /child forked/, "nil"])
  end
end
