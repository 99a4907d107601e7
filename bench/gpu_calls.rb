# frozen_string_literal: true

# Measures the targets for a process a rank on a GPU, and prints each beside its limit as a Markdown table. It starts an
# MPS server of its own.
#
#   ruby bench/gpu_calls.rb [--peers FILE] [--gradients FILE] [--only PATTERN] [--rows FILE]
#
# docs/performance.md describes the files.

require_relative "support/judge"
require_relative "support/mps"

# The targets for calls on another tensor of another library each time, beside NCCL.
class GpuCallTargets < Judge
  TIMER = File.join(__dir__, "queued.rb")
  GRADIENTS = File.join(__dir__, "gradients.rb")
  SMALL = 1024
  LARGE = 256 << 20

  def initialize(peers: File::NULL, gradients: nil, **options)
    super(**options)
    @peers = times_in(peers, fields: %w[call ranks bytes])
    @gradients = gradients
  end

  def run
    return if C.gpu_count.zero?

    all_reduce
    other_calls
    without_peer_access
    against_nccl("sync_gradients", 1) { [{ call: "all_reduce", **gradient_rows.first }] } if @gradients
    judge("without MPS, a 1 KiB exchange of Buffers", "%.2f x their all-reduce", ..3, -> { in_turns }) { _1[:ratio] }
    [2, 8].each { |ranks| report_all_reduce(ranks) }
  end

  private

  def nccl(row) = @peers[row.values_at(:call, :ranks, :size)]
  def against_nccl(name, factor, &rows) = judge(name, "%.2f x NCCL's speed", factor.., rows) { nccl(_1) / _1[:time_us] }

  def all_reduce
    of = ->(memory, sizes) { rows.select { _1 in { call: "all_reduce", memory: ^memory, size: ^sizes } } }
    against_nccl("all_reduce, up to 4 MiB", 1.5) { of.call("foreign", ...LARGE) }
    against_nccl("all_reduce, 256 MiB", 1.2) { of.call("foreign", LARGE) }
    against_nccl("all_reduce of Buffers, 256 MiB", 2) { of.call("buffers", LARGE) }
  end

  def other_calls
    %w[all_gather reduce_scatter broadcast all_to_all exchange].each do |call|
      small, larger = [SMALL, (SMALL + 1)..].map { |sizes| -> { rows.select { _1 in { call: ^call, size: ^sizes } } } }
      judge(call, "NCCL + %.2f us", ..1, small) { |row| row[:time_us] - nccl(row) }
      against_nccl(call, 1, &larger)
    end
  end

  # These have no target. The file of rows has the other calls.
  def report_all_reduce(ranks)
    return unless (name = "all_reduce, #{ranks} processes").match?(@only)

    times = rows(ranks).select { _1 in { call: "all_reduce", type: "float32", memory: "foreign" } }
    puts "| #{name} | | | #{times.map { describe(_1) }.join("; ")} | |"
  end

  # Four ranks on one link read six times the tensor. The file of rows has their exchanges too.
  def without_peer_access
    all = -> { rows(4, "(all_reduce|exchange) .* float32 foreign", "contexts") }
    of = ->(size) { -> { all.call.select { _1 in { call: "all_reduce", size: ^size } } } }
    judge("no peer access", "%.2f x NCCL's time with it", ..1.5, of.call(SMALL)) { _1[:time_us] / nccl(_1) }
    judge("no peer access", "%.2f x the PCIe floor", ..1.15, of.call(LARGE)) { _1[:time_us] / (6 * upload_us) }
  end

  def upload_us = @upload_us ||= job_rows(1, File.join(__dir__, "upload.rb"), LARGE.to_s).first[:time_us]
  def in_turns = job_rows(4, File.join(__dir__, "turns.rb"))
  def gradient_rows = Mps.serving(4) { job_rows(4, GRADIENTS, @gradients, "gpu") }

  def rows(ranks = 4, pattern = "", isolate = nil)
    @measured[[ranks, isolate]] ||= Mps.serving(ranks) { job_rows(ranks, TIMER, pattern, isolate:) }
  end

  def job_rows(ranks, *script, isolate: nil)
    rows_from({ "IGNIS_ISOLATE" => isolate }, RbConfig.ruby, COMMAND, "run", "-n", ranks.to_s, *script)
      .each { |row| @log.puts JSON.generate({ isolate:, **row }) }
  end
end

GpuCallTargets.main("peers", "gradients")
