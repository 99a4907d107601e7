# frozen_string_literal: true

# Measures every speed target of several processes, and prints each beside its limit as a Markdown table.
#
#   ruby bench/processes.rb --peers FILE [--crowded FILE] [--only PATTERN] [--rows FILE]
#
# A file of peers has their lines of JSON, as docs/performance.md describes them.

require_relative "support/judge"

# The targets for a float32 all-reduce with one process a rank.
class ProcessTargets < Judge
  SIZES = { "8 B to 1 KiB" => "-b 8 -e 1K -f 2 -n 5000", "1 KiB" => "-b 1K -e 1K -n 500",
            "1 MiB" => "-b 1M -e 1M -n 100", "64 MiB" => "-b 64M -e 64M -n 5",
            "256 MiB" => "-b 256M -e 256M -n 10" }.freeze

  def initialize(peers: File::NULL, crowded: nil, **options)
    super(**options)
    @peers = times_in(peers)
    @crowded = crowded && times_in(crowded)
  end

  def run
    [4, 2, 8].each do |count|
      host(count) if count == 4 || @peers.any? { |(_, _, ranks), _| ranks == count }
      gpu(count) if C.gpu_count.positive?
    end
    crowded if @crowded
  end

  private

  def rows(count, size, flags) = -> { bench("all_reduce --processes #{count} #{SIZES.fetch(size)} #{flags}") }
  def peer(name, device, row, times = @peers) = times[[name, device, row[:ranks], row[:size]]]
  def open_mpi(row) = peer("openmpi-shm", "cpu", row)

  def host(count)
    { "Buffers" => ["", 3, 3], "Strings" => ["--foreign", 1.5, 2] }.each do |kind, (flag, *factors)|
      name = "host, #{count} processes, #{kind}"
      sized = ->(size) { rows(count, size, "--device cpu #{flag}") }
      judge("#{name}, 8 B to 1 KiB", "Open MPI + %.2f us", ..1, sized["8 B to 1 KiB"]) { _1[:time_us] - open_mpi(_1) }
      ["1 MiB", "64 MiB"].zip(factors) do |size, factor|
        judge("#{name}, #{size}", "%.2f x Open MPI's speed", factor.., sized[size]) { open_mpi(_1) / _1[:time_us] }
      end
    end
  end

  def gpu(count)
    name = "one GPU, #{count} processes"
    { "1 KiB" => 2, "256 MiB" => 1.1 }.each do |size, limit|
      near_floor("#{name}, Buffers, #{size}", limit, &rows(count, size, "--device 0"))
    end
    return unless count == 4

    foreign = rows(count, "64 MiB", "--device 0 --foreign")
    judge("#{name}, other tensors, 64 MiB", "%.2f x Gloo's speed", 20.., foreign) do |row|
      peer("gloo", "cuda", row) / row[:time_us]
    end
  end

  def crowded
    judge("8 processes on 2 cores, 1 KiB", "%.2f x Gloo's speed", 1.., -> { crowded_rows }) do |row|
      peer("gloo", "cpu", row, @crowded) / row[:time_us]
    end
    judge("the same, a rank that waits a second", "%.2f %% of a core", ..5, -> { waiting_rows }) { |row| row[:percent] }
  end

  def on_two_cores(*arguments) = rows_from("taskset", "-c", "0,1", RbConfig.ruby, COMMAND, *arguments)
  def crowded_rows = on_two_cores(*"bench all_reduce --processes 8 --device cpu #{SIZES["1 KiB"]}".split, *REPEATING)
  def waiting_rows = on_two_cores("run", "-n", "8", File.join(__dir__, "waiting.rb"))
end

ProcessTargets.main("peers", "crowded")
