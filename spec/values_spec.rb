# frozen_string_literal: true

RSpec.describe "Collectives on Ruby values" do
  Helpers::MODES.values_at(0, 2).each do |mode|
    context "with processes on #{mode.name}", mode.metadata do
      let(:crew) { standing_crew(3) }

      it "reduces one number a rank, exactly" do
        expect(crew.run("C::REDUCTION_OPS.map { comm.all_reduce_value([0.1, 0.2, 0.7][rank], op: _1) }"))
          .to all(eql([0.1 + 0.2 + 0.7, 0.1 * 0.2 * 0.7, 0.1, 0.7, (0.1 + 0.2 + 0.7) / 3]))
        expect(crew.run("[comm.all_reduce_value(2**70 + rank), comm.all_reduce_value(rank * rank, op: :avg),
                          comm.all_reduce_value([1, 0.5, 2][rank])]"))
          .to all(eql([(3 * (2**70)) + 3, 5.0 / 3, 3.5]))
        expect(crew.run("%i[min max].map { comm.all_reduce_value(rank == 1, op: _1) }")).to all(eq([false, true]))
      end

      it "reduces Hashes over the union of their keys, whatever their order" do
        found = crew.run("comm.all_reduce_value([%w[cat cat dog], %w[owl dog cat], []][rank].tally).to_a")
        expect(found).to all(eq([["cat", 3], ["dog", 2], ["owl", 1]]))
        expect(crew.run("%i[avg min prod].map { comm.all_reduce_value({ all: rank + 1, by: rank.zero? ? {} : { 7 => 2.0 * rank } }, op: _1) }"))
          .to all(eql([{ all: 2.0, by: { 7 => 3.0 } }, { all: 1, by: { 7 => 2.0 } }, { all: 6, by: { 7 => 8.0 } }]))
        expect(crew.try("comm.all_reduce_value({ a: rank == 1 ? { b: 1 } : 1 })"))
          .to all(have_raised("MismatchError", /both Hashes and single values at \[:a\]/))
        expect(crew.run("roll_call")).to all(eq(6))
      end

      it "broadcasts and gathers JSON values of any size" do
        expect(crew.run('comm.broadcast_object(rank == 2 ? { lr: 0.1, "é" => [nil, true, 2**80, :name] } : Object.new, root: 2)'))
          .to all(eq({ "lr" => 0.1, "é" => [nil, true, 2**80, "name"] }))
        expect(crew.run('comm.all_gather_object({ text: "x" * (rank << 21) }, symbolize_names: true).map { _1[:text].size }'))
          .to all(eq([0, 1 << 21, 2 << 21]))
      end

      it "counts each local rank's number, and each process's object" do
        expect(crew.run(<<~RUBY)).to all(eq([6, 15, [0, 1, 2], 1]))
          @comm = open_communicator(2)
          [comm.all_reduce_value(1), comm.all_reduce_value(comm.local_ranks), comm.all_gather_object(rank), comm.broadcast_object(rank, root: 3)]
        RUBY
      end

      it "raises everywhere if one process refuses or differs, and goes on" do
        others = [have_raised("MismatchError", /rank 2 refused/)] * 2
        ["comm.all_gather_object(rank == 2 ? Time.now : 1)", "comm.all_reduce_value(rank == 2 ? nil : 1)",
         "rank == 2 ? comm.broadcast_object(1, from: 0) : comm.broadcast_object(1)"].each do |code|
          expect(crew.try(code)).to match([*others, have_raised("ArgumentError")])
        end
        ["comm.all_reduce_value(1, op: rank == 2 ? :max : :sum)", "comm.broadcast_object(1, root: rank)",
         "comm.all_reduce_value(rank.zero? || 1, op: :max)", "comm.all_reduce(buffer([1]), scale: rank + 0.5)"].each do |code|
          expect(crew.try(code)).to all(have_raised("MismatchError"))
        end
        expect(crew.run("roll_call")).to all(eq(6))
      end

      it "scales tensors, whether they are inline, mapped or staged" do
        expect(crew.run(<<~RUBY)).to all(eq([[1.5]] * 24))
          [3, 100_000].product(C::ALGORITHMS.first(4), %i[all_reduce reduce_scatter foreign]).map do |count, algorithm, call|
            tensor = buffer([rank + 1] * count)
            tensor = comm.device == :cpu ? C::Buffer.wrap(tensor.to_binary) : Cuda::Tensor.new(tensor.to_a, comm.device) if call == :foreign
            comm.public_send(call == :foreign ? :all_reduce : call, tensor, scale: 0.25, algorithm:).to_a.uniq
          end
        RUBY
      end
    end
  end

  context "with one process" do
    let(:comm) { communicator(1) }

    it "propagates NaN, and orders -0.0 below 0.0" do
      pair = communicator(2)
      found = [[1, Float::NAN], [0.0, -0.0], [-0.0, 0.0]].product(%i[min max]).map { |numbers, op| pair.all_reduce_value(numbers, op:) }
      expect(found.map(&:to_s)).to eq(%w[NaN NaN -0.0 0.0 -0.0 0.0])
    end

    it "returns a copy, in which every Float is the same" do
      floats = Random.new(1).bytes(8000).unpack("d*") + [Float::INFINITY, -0.0, 5e-324]
      expect(comm.broadcast_object(floats).map(&:to_s)).to eq(floats.map(&:to_s))
      expect(comm.all_gather_object({ "json_class" => "String", "raw" => [65] })).to eq([{ "json_class" => "String", "raw" => [65] }])
    end

    it "keeps the class of a Hash's keys" do
      keys = ["a", :a, "1", 1, 1.0, "true", true, nil, "", "two\nlines é", :"'", -(2**70), [0, ["x", :y]]]
      hash = keys.each_with_index.to_h
      expect(communicator(2).all_reduce_value([hash, hash.to_a.reverse.to_h])).to eql(hash.transform_values { 2 * _1 })
    end

    it "returns every String equal, or refuses it", :bad_input do
      encodings = %w[UTF-8 BINARY US-ASCII ISO-8859-1 Shift_JIS UTF-16LE]
      ["", "ab", "é", "\0\e", "\xff\xfe"].product(encodings) do |bytes, encoding|
        string = bytes.dup.force_encoding(encoding)
        calls = [-> { comm.all_gather_object(string).first }, -> { comm.broadcast_object({ string => 1 }).keys.first },
                 -> { comm.all_reduce_value({ string => 1 }).keys.first }]
        is_text = string.empty? || string.ascii_only? || [bytes, encoding] == %w[é UTF-8]
        calls.each { |call| is_text ? expect(call.call).to(eq(string)) : expect(&call).to(raise_error(ArgumentError, /is a String/)) }
      end
    end

    it "says how to send what would arrive changed", :bad_input do
      { "é".b => /force_encoding\("UTF-8"\)/, "é".encode("ISO-8859-1") => /in ISO-8859-1.*encode\("UTF-8"\)/,
        { "a" => 1 }.compare_by_identity => /by identity/ }.each do |object, message|
        expect { comm.broadcast_object(object) }.to raise_error(ArgumentError, message)
      end
    end

    it "refuses a Hash that it cannot reduce", :bad_input do
      { { a: { "b" => [1] } } => /Float at \[:a\]\["b"\], got Array/, { Time.at(0) => 1 } => /keys that are.*got Time/,
        {}.tap { _1[:self] = _1 } => /contains itself/ }.to_a.each do |hash, message|
        expect { comm.all_reduce_value(hash) }.to raise_error(ArgumentError, message)
      end
      expect { comm.all_reduce_value(loss: 1) }.to raise_error(ArgumentError, /needs its braces/)
    end

    it "sends its first object from a trap handler" do
      expect(script_output(<<~RUBY)).to eq("[1]\n")
        require "ignis-collective"
        comm = Ignis::Collective::Communicator.open(host_ranks: 1)
        trap("USR1") { p comm.broadcast_object([1]) }
        Process.kill("USR1", Process.pid)
      RUBY
    end

    it "names the part of an object that is no JSON value", :bad_input do
      { { a: [1, Time.at(0)] } => /object\[:a\]\[1\] is Time/, { 1 => 2 } => /the key 1/, { a: 1, "a" => 2 } => /"a" twice/,
        ["\xff".b] => /object\[0\] is a String that is not text/, [1r] => /is Rational/ }.each do |object, message|
        expect { comm.broadcast_object(object) }.to raise_error(ArgumentError, message)
      end
      expect { comm.broadcast_object([].tap { _1 << _1 }) }.to raise_error(ArgumentError, /contains itself/)
      expect { comm.broadcast_object(BasicObject.new) }.to raise_error(ArgumentError, /is BasicObject/)
    end

    it "refuses a wrong op, root or number", :bad_input do
      expect { comm.all_reduce_value(1, op: :xor) }.to raise_error(ArgumentError, /Invalid reduction op: xor/)
      expect { comm.all_reduce_value(true) }.to raise_error(ArgumentError, /only op: :min/)
      expect { comm.all_reduce_value([1, 2]) }.to raise_error(ArgumentError, /one number a local rank/)
      expect { comm.all_gather_object(loss: 1) }.to raise_error(ArgumentError, /needs its braces/)
      expect { comm.broadcast_object(1, root: 1) }.to raise_error(ArgumentError, /Valid: 0-0/)
    end
  end
end
