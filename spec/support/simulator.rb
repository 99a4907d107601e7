# frozen_string_literal: true

require "json"

# Runs the steps of a plan's file as they stand, for several calls, under one random schedule. It shares nothing with the
# verifier. A move takes time, so that two can be caught overlapping. Each chunk is two halves, for groups of two blocks.
class Simulator
  CALLS = 3
  # A thread block, with the slots of the move that it is in.
  Block = Struct.new(:rank, :steps, :next, :busy)

  def initialize(file, random)
    @header = file["header"]
    @random = random
    @ranks = @header["ranks"]
    @blocks = file["blocks"].map { |block| Block.new(block["rank"], halved(block["steps"])) }
    @calls = Array.new(@ranks, 0)
    @active = Array.new(@ranks, false)
    @actors = [*@blocks, *0...@ranks].shuffle(random:)
    @patience = [2, 8, 40, 400].sample(random:)
    @counts = Hash.new { |_, (kind, rank, number)| kind == :semaphore ? @header["semaphores"][rank][number] : 0 }
    @memory = {}
    @packed = @blocks.flat_map(&:steps).flat_map { _1["packets"] || [] }.to_h { [_1, true] }
  end

  # What went wrong, or nil.
  def fault
    catch(:fault) do
      nil while advance
      next :deadlock unless @calls.all?(CALLS) && @active.none?

      :leftover if @counts.any? { |key, count| key.first != :barrier && count != @counts.default(key) }
    end
  end

  private

  def halved(steps)
    steps.flat_map do |step|
      next [step] unless step["op"] == "move"

      index, blocks = step["share"] || [0, 1]
      Array.new(2 * step["count"]) { _1 }.each_slice(2 * step["count"] / blocks).to_a[index].map do |offset|
        step.merge(%w[from to packets].to_h { |key| [key, (step[key] || []).map { |rank, name, at| [rank, buffer(name), (2 * at) + offset] }] })
      end
    end
  end

  def buffer(name) = name == "output" && @header["in_place"] ? "input" : name

  # The first block or rank in line that can goes on. Now and then that one goes to the end of the line.
  def advance
    place = @actors.index { _1.is_a?(Block) ? step(_1) : turn_over(_1) }
    @actors << @actors.delete_at(place) if place && @random.rand(@patience).zero?
    place
  end

  # Starts or ends a rank's call.
  def turn_over(rank)
    own = @blocks.select { _1.rank == rank }
    return false if @active[rank] ? own.any? { _1.next < _1.steps.size } : @calls[rank] == CALLS

    @active[rank] ? finish(rank) : start(rank, own)
    @active[rank] = !@active[rank]
    true
  end

  def start(rank, blocks)
    @calls[rank] += 1
    blocks.each { _1.next = 0 }
    @memory.delete_if { |(owner, name), _| owner == rank && name != "scratch" }
    (2 * @header["chunks"]).times { |index| @memory[[rank, "input", index]] = [[@calls[rank], rank, index]] }
  end

  def finish(rank)
    throw :fault, :late if @blocks.any? { |block| block.busy&.flatten(1)&.any? { |owner, name| owner == rank && name != "scratch" } }
    expected(rank).each { |(name, index), value| throw :fault, :wrong if @memory[[rank, buffer(name), index]]&.sort != value }
  end

  def expected(rank)
    whole = 2 * @header["chunks"]
    part = whole / @ranks
    share = ->(from, index) { [@calls[rank], from, index] }
    sum = ->(index) { Array.new(@ranks) { share[_1, index] } }
    outputs = { "all_reduce" => [whole, sum], "broadcast" => [whole, -> { [share[@header["root"], _1]] }],
                "reduce" => [rank == @header["root"] ? whole : 0, sum], "reduce_scatter" => [part, -> { sum[(rank * part) + _1] }],
                "all_gather" => [whole * @ranks, -> { [share[*_1.divmod(whole)]] }],
                "all_to_all" => [whole, -> { [share[_1 / part, (rank * part) + (_1 % part)]] }] }
    count, value = outputs.fetch(@header["collective"])
    Array.new(count) { [["output", _1], value[_1]] }
  end

  def step(block)
    step = block.steps[block.next] if @active[block.rank]
    return false unless step
    return move(block, step) if step["op"] == "move"

    (step["op"] == "barrier" ? meet(block, step) : count(block.rank, step)) && (block.next += 1)
  end

  def count(rank, step)
    ends = step["op"] == "signal" ? [rank, step["peer"]] : [step["peer"], rank]
    key = step["semaphore"] ? [:semaphore, rank, step["semaphore"]] : [:channel, ends, step["channel"]]
    change = %w[signal release].include?(step["op"]) ? 1 : -1
    @counts[key] + change >= 0 && (@counts[key] += change)
  end

  def meet(block, step)
    others = @blocks.select { !_1.equal?(block) && _1.rank == block.rank && _1.steps.include?(step) }
    others.all? { _1.steps[_1.next] == step } && others.each { _1.next += 1 }
  end

  # Each call has packets of its own, and with double scratch all of that.
  def place(slot, call) = slot[1] == "scratch" && (@packed[slot] || @header["double_scratch"]) ? [*slot, call] : slot

  def move(block, step)
    call = @calls[block.rank]
    sources, targets = [step["from"], step["to"] + step["packets"]].map { |slots| slots.map { place(_1, call) } }
    return end_move(block, sources, targets) if block.busy
    return false if step["unpacks"] && !arrived?(step["from"].select { @packed[_1] }, call)

    check_access(sources, targets, call)
    throw :fault, :format if (!step["unpacks"] && step["from"].any?(&@packed)) || step["to"].any?(&@packed)
    block.busy = [sources, targets]
  end

  def arrived?(slots, call) = slots.any? && slots.all? { @memory.key?(place(_1, call)) }

  def check_access(sources, targets, call)
    (sources + targets).each { |rank, name| throw :fault, :outside unless name == "scratch" || (@active[rank] && @calls[rank] == call) }
    @blocks.filter_map(&:busy).each do |reads, writes|
      throw :fault, :race if writes.intersect?(sources + targets) || reads.intersect?(targets)
    end
  end

  def end_move(block, sources, targets)
    value = sources.flat_map { @memory[_1] || throw(:fault, :unwritten) }
    throw :fault, :twice if targets.any? { @packed[_1.first(3)] && @memory.key?(_1) }
    throw :fault, :doubled if value.map { _1[1] }.uniq!
    targets.each { @memory[_1] = value }
    block.busy = nil
    block.next += 1
  end
end
