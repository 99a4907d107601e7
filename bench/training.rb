# frozen_string_literal: true

# Measures the speed targets of training, and prints each beside its limit as a Markdown table.
#
#   ruby bench/training.rb [--gradients FILE --peers FILE] [--only PATTERN] [--rows FILE]
#
# docs/performance.md describes the files. The gradients' rows need Torch.rb.

require_relative "support/judge"

# The targets for DataParallel and for graphs.
class TrainingTargets < Judge
  CALLS = 100
  GRADIENTS = File.join(__dir__, "gradients.rb")

  def initialize(gradients: nil, peers: File::NULL, **options)
    super(**options)
    @gradients = gradients
    @peers = times_in(peers)
  end

  def run
    sync("cpu", "cpu", 2) if @gradients
    return if C.gpu_count.zero?

    sync("gpu", "cuda", 20) if @gradients
    replays = -> { [8, 1024].map { |bytes| replay_row(bytes) } }
    judge("a graph of #{CALLS} all-reduces, 4 ranks", "%.2f us each", ..3, replays) { |row| row[:time_us] }
  end

  private

  def sync(place, torch_device, factor)
    name = "sync_gradients, 4 processes, #{place}"
    plain, compressed = [nil, "bfloat16"].map { |how| -> { sync_rows(place).select { |row| row[:compress] == how } } }
    { name => plain, "#{name}, compressed" => compressed }.each do |title, rows|
      judge(title, "%.2f x Gloo's speed", factor.., rows) { |row| gloo(torch_device, row) / row[:time_us] }
    end
    judge("#{name}, outside the engine", "%.2f us a tensor", ..10, plain) { |row| row[:ruby_us] }
    judge("#{name}, its check for drift", "%.2f%% of its time", ..1, -> { sync_rows(place) }) { _1[:check_percent] }
  end

  def gloo(device, row) = @peers[["gloo", device, row[:ranks], row[:size]]]

  def sync_rows(place)
    @measured[place] ||= rows_from(RbConfig.ruby, COMMAND, "run", "-n", "4", GRADIENTS, @gradients, place)
                         .each { |row| @log.puts JSON.generate(row) }
  end

  # Each replay is waited for. Its calls take turns at two sets of tensors.
  def replay_row(bytes)
    C::Communicator.open(gpu_ids: [0] * 4) do |comm|
      sets = Array.new(2) { Array.new(4) { |rank| C::Buffer.empty(bytes / 4, device: 0).fill(rank) } }
      stream = C::Stream.new(device: 0)
      graph = stream.capture { CALLS.times { |call| comm.all_reduce(sets[call % 2], op: :avg, stream:) } }
      seconds = Array.new(101) { time { graph.replay.stream.synchronize } }.sort[50]
      abort "a replay is wrong" unless sets.flatten.flat_map(&:to_a).all?(1.5)
      { size: bytes, time_us: seconds * 1e6 / CALLS }.tap { |row| @log.puts JSON.generate(row) }
    end
  end

  def time
    start = Process.clock_gettime(Process::CLOCK_MONOTONIC)
    yield
    Process.clock_gettime(Process::CLOCK_MONOTONIC) - start
  end
end

TrainingTargets.main("gradients", "peers")
