# frozen_string_literal: true

RSpec.describe "examples/torch_digits.rb", :slow, needs: :torch do
  # Three clouds of points, one for each label.
  let(:table) do
    random = Random.new(7)
    Array.new(508) { |row| Array.new(5) { |column| (random.rand(-1.5..1.5) + (column == row % 3 ? 4 : 0)).round(2) } << (row % 3) }
  end

  def train(ranks, device)
    Dir.mktmpdir do |folder|
      File.write(path = File.join(folder, "data.csv"), table.map { "#{_1.join(",")}\n" }.join)
      ruby(File.join(ROOT, "exe/ignis-collective"), "run", "-n", ranks.to_s, File.join(ROOT, "examples/torch_digits.rb"), path,
           "--epochs", "4", "--device", device).first
    end
  end

  { "cpu" => {}, "0" => { gpus: 1 } }.each do |device, metadata|
    it "learns on device #{device}, where four ranks follow one and end with the same bits", metadata do
      one, four = [1, 4].map { train(_1, device) }
      losses = [one, four].map { _1.scan(/loss (\S+)/).flatten.map(&:to_f) }
      expect(losses.last).to match(losses.first.map { be_within(1e-4).of(_1) }).and have_attributes(size: 4)
      expect([four.scan(/weights (\h+)/).tally.values, four[/accuracy ([\d.]+)%/, 1].to_f]).to match([[4], be >= 95])
      expect(four).to include(" of 101)")
    end
  end
end
