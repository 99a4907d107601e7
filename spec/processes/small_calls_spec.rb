# frozen_string_literal: true

RSpec.describe "Small calls between processes" do
  [Helpers::MODES.first, *Helpers::HOST_MODES.first(2)].each do |mode|
    context "with #{mode.name}", mode.metadata do
      let(:crew) { standing_crew(3) }

      # On both sides of the lengths up to which Strings are copied, and travel inline. The last takes several windows.
      [0, 3, 681, 684, 2046, 2049, 65_535, 65_538].each do |count|
        it "moves and reduces #{count} elements in Strings, each time in others" do
          rows = Array.new(3) { |rank| Array.new(count) { (_1 * 7) + (rank * 100_000) } }
          sums = rows.transpose.map(&:sum)
          expected = Array.new(3) { [sums, rows.flatten, sums[_1 * count / 3, count / 3], rows[2], rows[_1 - 1], rows[_1]] }
          expect(crew.run(<<~RUBY)).to eq(expected.map { [_1] })
            Array.new(3) do
              own = Array.new(#{count}) { (_1 * 7) + (rank * 100_000) }.pack("l*")
              blank = ->(count) { "?".b * 4 * count }
              [comm.all_reduce(own, into: blank[#{count}], dtype: :int32), comm.all_gather(own, into: blank[#{3 * count}]),
               comm.reduce_scatter(own, into: blank[#{count / 3}], dtype: :int32), comm.broadcast!(own.dup, root: 2),
               comm.exchange(own, to: (rank + 1) % 3, into: blank[#{count}], from: (rank - 1) % 3), own].map { _1.unpack("l*") }
            end.uniq
          RUBY
        end
      end

      it "gives Floats the results that they have in a Hash, with zeros, infinities and NaN" do
        expect(crew.run(<<~RUBY)).to all(eq([]))
          [-0.0, 0.0, 0.1, 1e308, -Float::INFINITY, Float::NAN].repeated_permutation(3).first(150).product(C::REDUCTION_OPS).reject do |all, op|
            comm.all_reduce_value(all[rank], op:).inspect == comm.all_reduce_value({ x: all[rank] }, op:)[:x].inspect
          end
        RUBY
        expect(crew.try("comm.all_reduce_value(rank.zero? || 0.5, op: :max)")).to all(have_raised("MismatchError", /bools/))
        expect(crew.run("[509, 510, 511].map { |size| comm.all_gather_object('x' * (size + rank - 1)).map(&:size) }"))
          .to all(eq([[508, 509, 510], [509, 510, 511], [510, 511, 512]]))
      end

      { "comm.all_gather(+'abcd', into: 'x' * 12, op: :sum)" => /unknown keyword/,
        "comm.reduce_scatter(own = 'x' * 12, into: own)" => /Unequal sizes/,
        "comm.all_gather(+'abcd', into: ('x' * 12).freeze)" => /frozen/,
        "comm.reduce_scatter('x' * 12, into: 'x' * 8)" => /Unequal sizes/,
        "comm.reduce_scatter('x' * 12_000, into: 'x' * 8)" => /Unequal sizes/,
        "comm.broadcast!(+'abcd', root: 3)" => /Invalid GPU index/,
        "comm.broadcast!(+'abcd', root: -1)" => /Invalid GPU index/,
        "comm.all_reduce_value(0.5, dtype: :float32)" => /unknown keyword/,
        "comm.barrier(1)" => /wrong number of arguments/,
        "comm.barrier { 1 }" => /takes no block/,
        "comm.all_reduce_value(0.5) { 1 }" => /takes no block/ }.each do |call, message|
        it "refuses #{call}, and the others hear of it", :bad_input do
          crew.run("roll_call")
          outcomes = crew.try("rank == 1 ? #{call} : roll_call")
          expect(outcomes.delete_at(1).message).to match(message)
          expect(outcomes).to all(have_raised("MismatchError"))
          expect(crew.run("roll_call")).to all(eq(6))
        end
      end
    end
  end

  it "broadcasts long Strings from any rank of processes that have two", Helpers::MODES.first.metadata do
    expect(crew_of(2).run(<<~RUBY)).to all(eq([true]))
      C::Communicator.open(host_ranks: 2, rank:, world_size: 2) do |pairs|
        [70_001, (5 << 20) + 1].product([0, 1, 3]).map do |bytes, root|
          strings = pairs.local_ranks.map { Random.new(_1).bytes(bytes) }
          outputs = pairs.broadcast(strings, root:, into: Array.new(2) { "?" * bytes })
          (outputs + pairs.broadcast!(strings, root:)).map(&:b).uniq == [Random.new(root).bytes(bytes)]
        end.uniq
      end
    RUBY
  end

  it "takes at most 64 MiB of address space for each peer", Helpers::MODES.first.metadata do
    bytes = [2, 4].map do |count|
      crew_of(count).run(<<~RUBY).max
        [4, 4 << 10, 1 << 20].each { comm.all_reduce("\\0".b * _1) }
        comm.world_size.times { comm.exchange(+"abcd", to: (rank + _1) % comm.size, into: +"....", from: (rank - _1) % comm.size) }
        ranges = File.foreach("/proc/self/maps").grep(/memfd/).map { _1[/\\h+-\\h+/].split("-").map(&:hex) }
        ranges.sum { |from, to| to - from }
      RUBY
    end
    expect((bytes.last - bytes.first) / 2).to be_between(1, 64 << 20)
  end
end
