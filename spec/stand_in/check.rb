# frozen_string_literal: true

# Run by spec/stand_in_spec.rb.
RSpec.describe "ignis-collective check on GPUs" do
  include Command

  # The exit status, the output and the report.
  def check(gpus, most_bytes, **env)
    Dir.mktmpdir do |folder|
      status, out, = with_env("CUDA_VISIBLE_DEVICES" => gpus, **env) { run("check --device gpu -e #{most_bytes} -o #{folder}/report") }
      [status, out, File.read("#{folder}/report")]
    end
  end

  def links(out) = out.scan(/^ok .* over ([\w ]+) \(/).flatten

  it "checks each kind of link between GPUs" do
    status, out, report = check("0,1", "1K")
    expect([status, links(out)]).to eq([0, %w[device_memory cuda_ipc nvlink nvlink host_staged host_staged ucx]])
    expect(report).to include("GPU 1: Stand-in", "<uuid>", 'by :multicast: {"algorithm":"multicast"')
  end

  it "checks the flags and the staging on a lone GPU" do
    status, out, = check("0", "1K")
    expect([status, links(out)]).to eq([0, %w[device_memory cuda_ipc p2p host_staged ucx]])
  end

  it "fails for a link that the self-test has given up, which info names too" do
    fault = { "STAND_IN_FAULT" => "flaky_reads 0 1", "IGNIS_UCX" => "/none" }
    cause = /peer access is not used between ranks 0-1, because an all-reduce .* numbers wrong/
    expect(check("0,1", "1K", **fault)).to match([1, /^FAILED 2 GPUs with a process each over host_staged.*\n +the self-test: #{cause}/, cause])
    info, = ruby(File.join(ROOT, "exe/ignis-collective"), "info", env: { "CUDA_VISIBLE_DEVICES" => "0,1,2", **fault })
    expect(info).to match(cause).and match(/nvlink +available between 2 pairs/)
  end

  it "fails for a switch that gives wrong sums, though the calls do without it" do
    cause = /multicast is not used, because .* the switch gave GPU 0 a sum/
    expect(check("0,1", "1K", "STAND_IN_MULTICAST_FAULT" => "add 1", "IGNIS_UCX" => "/none")).to match([1, cause, cause])
  end

  it "has info try the switch" do
    states = [{}, { "STAND_IN_MULTICAST_FAULT" => "add 1" }, { "CUDA_VISIBLE_DEVICES" => "0" }].map do |env|
      ruby(File.join(ROOT, "exe/ignis-collective"), "info", env: { "CUDA_VISIBLE_DEVICES" => "0,1", **env }).first[/^  multicast +(.*)/, 1]
    end
    expect(states).to match(["available", /\Aunavailable: .* the switch gave GPU 0 a sum/, "unavailable: it needs two GPUs"])
  end

  it "fails if the driver does not start" do
    expect(check("0,1", "1K", "STAND_IN_INIT_ERROR" => "802")).to match([1, /^FAILED .*\n.*error 802/, /error 802/])
  end
end
