# frozen_string_literal: true

# Measures the speed targets between hosts, and the cost model's error, and prints them as Markdown tables.
#
#   ruby bench/hosts.rb --peers FILE [--only PATTERN] [--rows FILE]
#
# A file of peers has their lines of JSON, as docs/performance.md describes them.

require "tempfile"
require_relative "support/judge"

# The targets for a float32 all-reduce between four processes that stand in for four hosts, over TCP on loopback.
class HostTargets < Judge
  SIZES = { "1 KiB" => "-b 1K -e 1K -n 1000", "64 KiB" => "-b 64K -e 64K -n 100", "1 MiB" => "-b 1M -e 1M -n 30",
            "64 MiB" => "-b 64M -e 64M -n 2 -w 1" }.freeze
  EXPLAIN = <<~RUBY
    ENV["IGNIS_HOST_ID"] = ENV["RANK"]
    comm = Ignis::Collective::Communicator.from_env(device: ARGV.first == "cpu" ? :cpu : 0)
    rows = [10, 16, 20, 26].map { { size: 1 << _1, **comm.explain(:all_reduce, bytes: 1 << _1) } }
    rows.each { puts JSON.generate(_1) } if comm.rank.zero?
  RUBY

  def initialize(peers: File::NULL, **options)
    super(**options)
    @peers = times_in(peers)
    ENV["UCX_TLS"] = "tcp"
  end

  def run
    judge("host, 1 KiB, in the clear", "%.2f x Open MPI's time", ..1.25, rows("1 KiB", encrypt: "off")) do |row|
      row[:time_us] / peer("openmpi-tcp", row)
    end
    judge("host, 1 KiB", "%.2f x the time in the clear", ..1.15, rows("1 KiB")) do |row|
      row[:time_us] / rows("1 KiB", encrypt: "off").call.first[:time_us]
    end
    ["1 MiB", "64 MiB"].product([["Open MPI", "openmpi-tcp"], %w[Gloo gloo]]) do |size, (title, name)|
      judge("host, #{size}", "%.2f x #{title}'s speed", 1.., rows(size)) { peer(name, _1) / _1[:time_us] }
    end
    gpu if C.gpu_count.positive?
    puts "", "| size | IGNIS_ENCRYPT | measured | the model | its error | its choice |", "|---|---|---|---|---|---|"
    SIZES.keys.product(%w[auto off]) { |size, encrypt| compare(size, encrypt) }
    compare("64 MiB", "auto", 0) if C.gpu_count.positive?
  end

  private

  def rows(size, device = "cpu", encrypt: "auto")
    -> { bench("all_reduce --processes 4 --hosts 4 --device #{device} #{SIZES[size]}", "IGNIS_ENCRYPT" => encrypt) }
  end

  def peer(name, row) = @peers[[name, row[:device] == "gpu" ? "cuda" : "cpu", row[:ranks], row[:size]]]

  def gpu
    { "Gloo" => "gloo", "NCCL" => "nccl" }.each do |title, name|
      judge("GPU, 64 MiB", "%.2f x #{title}'s speed", 1.., rows("64 MiB", 0)) { peer(name, _1) / _1[:time_us] }
    end
  end

  def compare(size, encrypt, device = "cpu")
    row = rows(size, device, encrypt:).call.first
    explained = explanations(encrypt, device).find { _1[:size] == row[:size] }
    measured = row[:time_us]
    predicted = explained[:predicted_us]
    error = format("%+.0f%%", 100 * ((predicted / measured) - 1))
    name = device == "cpu" ? size : "#{size} on the GPU"
    puts "| #{name} | #{encrypt} | #{measured.round(1)} us | #{predicted} us | #{error} | #{explained[:algorithm]} |"
  end

  def explanations(encrypt, device)
    Tempfile.create(["explain", ".rb"]) do |script|
      File.write(script, "require 'json'; require 'ignis-collective'\n#{EXPLAIN}")
      rows_from("env", "IGNIS_ENCRYPT=#{encrypt}", RbConfig.ruby, COMMAND, "run", "-n", "4", script.path, device.to_s)
    end
  end
end

HostTargets.main("peers")
