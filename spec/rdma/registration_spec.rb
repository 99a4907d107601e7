# frozen_string_literal: true

# An adapter keeps the pages that were registered with it. Each example puts new pages behind an address that has crossed the network.
RSpec.describe "Memory that changes its pages over RDMA", :rdma do
  # Every element of a tensor is rank + 1 + round, so each round has another sum.
  def sums(ranks, rounds) = Array.new(rounds) { |round| [(1..ranks).sum + (ranks * round)] }

  it "is summed right in a Buffer that takes the address of a released one" do
    results = crew_on([0, 1]).run(<<~RUBY)
      Array.new(3) do |round|
        tensor = comm.all_reduce(C::Buffer.empty(1 << 20, dtype: :int32).fill(rank + 1 + round))
        [tensor.address, distinct(tensor)].tap { tensor.free; C.release_memory; comm.barrier }
      end.transpose
    RUBY
    expect(results).to all(match([satisfy("a reused address") { _1.uniq.size < 3 }, sums(2, 3)]))
  end

  it "is summed right by written plans after a process on the same host has released it" do
    expect(crew_on([0, 0, 1, 1]).run(<<~RUBY)).to all(all(eq(sums(4, 2))))
      [Plans.ring(4), Plans.all_pairs(4), Plans.two_level(4, 2)].map do |algorithm|
        Array.new(2) do |round|
          tensor = comm.all_reduce(C::Buffer.empty(1 << 19, dtype: :int32).fill(rank + 1 + round), algorithm:)
          distinct(tensor).tap { tensor.free; C.release_memory; comm.barrier }
        end
      end
    RUBY
  end

  it "arrives right in messages whose copies take the addresses of released ones" do
    expect(crew_on([0, 1]).run(<<~RUBY).last).to eq([[1], [2], [3]])
      Array.new(3) do |round|
        tensor = C::Buffer.empty(1 << 20, dtype: :int32).fill(rank.zero? ? round + 1 : 0)
        rank.zero? ? comm.send(tensor, dest_rank: 1) : comm.recv(tensor, src_rank: 0)
        distinct(tensor).tap { tensor.free; comm.barrier; C.release_memory; comm.barrier }
      end
    RUBY
  end

  it "is summed right in another library's memory, whose allocator has discarded its pages" do
    expect(crew_on([0, 1]).run(<<~RUBY)).to all(eq(sums(2, 3)))
      pointer = heap_pages(1 << 20)
      Array.new(3) do |round|
        discard_pages(pointer)
        pointer[0, pointer.size] = [rank + 1 + round].pack("l") * (pointer.size / 4)
        comm.all_reduce(pointer, dtype: :int32)
        distinct(pointer.to_str)
      end
    RUBY
  end

  it "is summed right in a mapped file that has been emptied" do
    expect(crew_on([0, 1]).run(<<~RUBY)).to all(eq(sums(2, 3)))
      file = File.open("/dev/shm", File::RDWR | File::TMPFILE).tap { _1.truncate(1 << 20) }
      mapped = IO::Buffer.map(file)
      Array.new(3) do |round|
        [0, mapped.size].each { file.truncate(_1) }
        mapped.set_string([rank + 1 + round].pack("l") * (mapped.size / 4))
        distinct(comm.all_reduce(mapped, dtype: :int32).get_string)
      end
    RUBY
  end

  it "is summed right in Strings and Buffers across forks and the end of other communicators" do
    expect(crew_on([0, 1]).run(<<~RUBY)).to all(eq(sums(2, 3).map { [_1] * 3 }))
      kept = C::Buffer.empty(1 << 18, dtype: :int32)
      Array.new(3) do |round|
        part = comm.split(color: 0)
        strings = [part, comm].map { _1.all_reduce([rank + 1 + round].pack("l") * (1 << 18), dtype: :int32) }
        found = [*strings.map { distinct(_1) }, distinct(comm.all_reduce(kept.fill(rank + 1 + round)))]
        part.destroy!
        Process.wait(fork { exit!(distinct(strings.last) == found.last) })
        strings.each(&:clear)
        $?.success? && found
      end
    RUBY
  end
end
