# frozen_string_literal: true

# Measures every speed target of plans that users write, and prints each beside its limit as a Markdown table.
#
#   ruby bench/plans.rb [--only PATTERN] [--rows FILE]

require "benchmark"
require "tmpdir"
require_relative "support/judge"
%w[ring all_pairs all_pairs_packets].each { |name| require_relative "../examples/plans/#{name}" }

# The targets for plans. Each is timed in turns with the algorithm that it is held against.
class PlanTargets < Judge
  ROUNDS = 3

  def run
    on_gpu if C.gpu_count.positive?
    judge("a ring of 64 ranks, written and proved", "%.2f s", ..1, -> { [proof_of(64)] }) { |row| row[:seconds] }
    growth = -> { [proof_of(64).merge(small: proof_of(16))] }
    judge("its time a step, beside a ring of 16", "%.2f x", ..2, growth) do |row|
      row[:seconds] / row[:steps] / (row[:small][:seconds] / row[:small][:steps])
    end
  end

  private

  def on_gpu
    against("the ring in the DSL, 1 KiB to 256 MiB", :ring, 1.10, Plans.ring(4), "-b 1K -e 256M -f 8 -n 20")
    against("all pairs, 256 MiB", :direct, 1.25, Plans.all_pairs(4), "-b 256M -e 256M -n 5")
    against("all pairs with packets, isolated, 1 KiB", :direct, 1, Plans.all_pairs_packets(4), "-b 1K -e 1K -n 300",
            "streams")
  end

  def against(name, algorithm, limit, plan, *how)
    rows = lambda do
      Dir.mktmpdir do |folder|
        plan.save(path = File.join(folder, "plan.json"))
        %w[float32 bfloat16].flat_map { |dtype| in_turns([path, algorithm], dtype, *how) }
      end
    end
    judge(name, "%.2f x `:#{algorithm}`", ..limit, rows) { |row| row[:time_us] / row[:other_us] }
  end

  # The first algorithm's rows, with the median time of each.
  def in_turns(algorithms, dtype, sweep, isolate = nil)
    rounds = Array.new(ROUNDS) do
      @measured.clear
      algorithms.map do |algorithm|
        bench("all_reduce #{sweep} --ranks 4 --device 0 -d #{dtype} --algorithm #{algorithm}",
              "IGNIS_ISOLATE" => isolate)
      end
    end
    own, other = rounds.transpose.map { |runs| runs.transpose.map { |rows| rows.sort_by { _1[:time_us] }[ROUNDS / 2] } }
    own.zip(other).map { |row, beside| row.merge(other_us: beside[:time_us]) }
  end

  def proof_of(ranks)
    { steps: Plans.ring(ranks).steps, seconds: Array.new(5) { Benchmark.realtime { Plans.ring(ranks) } }.sort[2] }
  end
end

PlanTargets.main
