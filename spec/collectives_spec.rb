# frozen_string_literal: true

RSpec.describe "Collectives" do
  Helpers::MODES.each do |mode|
    context "with #{mode.name}", mode.metadata do
      [1, 2, 5].product(Helpers::ALGORITHMS).each do |ranks, algorithm|
        context "with #{ranks} ranks by #{algorithm}", memcheck: ranks == 5 do
          let(:algorithm) { algorithm }

          include_examples "every collective", ranks
        end
      end

      it_behaves_like "exact arithmetic"
      it_behaves_like "scales, complex numbers and bools"
      it_behaves_like "point-to-point calls"
      it_behaves_like "the faults of other libraries"

      context "with bad input", :bad_input do
        include_examples "refusals"
      end

      Helpers::ALGORITHMS.each do |algorithm|
        it "runs 64 ranks by #{algorithm}" do
          comm = communicator(64)
          tensors = comm.buffers(rows(64, 130))
          shards = comm.reduce_scatter(tensors, algorithm:)
          expect(values(comm.all_reduce(tensors, algorithm:))).to all(eq(sum_of(rows(64, 130))))
          expect(values(comm.all_gather(shards, into: tensors.each { _1.fill(0) }, algorithm:))).to all(eq(sum_of(rows(64, 130))))
        end

        it "reduces 300 tensors at once by #{algorithm}" do
          comm = communicator(3)
          sizes = Array.new(300) { |index| index % 50 == 7 ? 9000 + index : (index * 37) % 29 }
          lists = sizes.map { |size| comm.buffers(rows(3, size)) }.transpose
          expect(values(comm.all_reduce_many(lists, algorithm:))).to all(eq(sizes.map { |size| sum_of(rows(3, size)) }))
        end

        it "keeps scratch under 64 MiB a rank for 4 x 96 MiB by #{algorithm}", :slow do
          comm = communicator(4)
          tensors = comm.devices.map.with_index { |device, rank| C::Buffer.empty(24 << 20, device:).fill(rank + 1) }
          used = -> { comm.devices.uniq.sum { C.memory_usage(_1)[:used] } }
          before = used.call
          expect(comm.reduce(tensors, algorithm:).to_binary == [10].pack("f") * (24 << 20)).to be(true)
          expect(used.call - before).to be <= 4 * (64 << 20)
        ensure
          tensors&.each(&:free)
        end
      end
    end
  end

  Helpers::MODES.reject(&:isolate).first(2).product(%i[float8_e4m3 float8_e5m2]).each do |mode, dtype|
    it "sums every pair of #{dtype} values on #{mode.name}", mode.metadata do
      codes = [*0..255].product([*0..255]).transpose
      table = Array.new(256) { Reference.decode(_1, dtype) }
      expected = Reference.exact(Reference.reduce(codes.map { table.values_at(*_1) }, dtype, :sum))
      [nil, "portable"].each do |kernels|
        comm = communicator(2, env: { "IGNIS_KERNELS" => kernels })
        tensors = codes.map { C::Buffer.from_binary(_1.pack("C*"), dtype:, device: comm.device) }
        expect(Reference.exact(comm.all_reduce(tensors).last.to_binary.bytes.map { table[_1] }) == expected).to be(true)
      end
    end
  end
end
