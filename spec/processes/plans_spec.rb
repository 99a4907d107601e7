# frozen_string_literal: true

RSpec.describe "Plans between processes" do
  Helpers::PROCESS_MODES.each do |mode|
    context "with #{mode.name}", mode.metadata do
      let(:crew) { standing_crew(3) }

      [1, 2].each do |local_ranks|
        it "gets random calls right, #{local_ranks} ranks a process, in tiny windows and tiles" do
          expect(crew.run(<<~RUBY)).to all(eq(3 * local_ranks))
            ENV["IGNIS_TILE_BYTES"] = "#{mode.gpus.zero? ? 128 : 1024}"
            @comm = open_communicator(#{local_ranks})
            ENV["IGNIS_TILE_BYTES"] = nil
            #{mode.gpus.zero? ? 200 : 40}.times { |seed| PlanTrial.new(comm, seed + #{local_ranks}000).run }
            comm.size
          RUBY
        end
      end

      it "gets large random calls right" do
        expect(crew.run("25.times { |seed| PlanTrial.new(comm, seed, largest: #{largest_for_plans(2_000_000)}).run }")).to all(eq(25))
      end

      it "keeps tensors of different dtypes and sizes apart in one plan's scratch" do
        expect(crew.run(<<~RUBY).uniq).to eq([[[6], [60], [600]]])
          tensors = [[:float32, 90_000], [:bfloat16, 7], [:int32, 3000]].map { |dtype, size| C::Buffer.empty(size, dtype:, device: comm.device) }
          Array.new(20) do
            tensors.each_with_index { |tensor, index| tensor.fill((rank + 1) * (10**index)) }
            values(comm.all_reduce_many(tensors, algorithm: Gallery.pipelined(3))).map(&:uniq)
          end.uniq.flatten(1)
        RUBY
      end

      it "raises in all when they hold different plans, and takes equal ones from anywhere" do
        ["Plans.all_pairs(3)", ":ring", ":auto"].each do |other|
          expect(crew.try("comm.all_reduce(buffer([1]), algorithm: rank == 1 ? #{other} : Plans.ring(3))"))
            .to all(have_raised("MismatchError", /by plan #{Plans.ring(3).digest}/))
        end
        expect(crew.try("comm.all_reduce(buffer([1]), algorithm: Plans.ring(rank == 0 ? 4 : 3))").map(&:name))
          .to eq(%w[PlanError MismatchError MismatchError])
        expect(crew.run("comm.all_reduce(buffer([rank]), algorithm: rank == 1 ? C::Plan.parse(Plans.ring(3).to_json) : Plans.ring(3)).to_a"))
          .to all(eq([3]))
      end
    end
  end
end
