# frozen_string_literal: true

RSpec.describe "the training examples", :slow do
  # Three clouds of points, one for each label.
  let(:table) do
    random = Random.new(7)
    Array.new(203) { |row| Array.new(5) { |column| (random.rand(-1.5..1.5) + (column == row % 3 ? 4 : 0)).round(2) } << (row % 3) }
  end
  let(:plain) { table.map { "#{_1.join(",")}\n" }.join }

  def train(text, *options, launcher: [], example: "data_parallel")
    Dir.mktmpdir do |folder|
      path = File.join(folder, "data.csv").tap { File.binwrite(_1, text) }
      ruby(*launcher, File.join(ROOT, "examples/#{example}.rb"), path, "--epochs", "4", *options)
    end
  end

  { "cpu" => {}, "0" => { gpus: 1 } }.each do |device, metadata|
    it "learns on device #{device}, and four ranks follow one", metadata do
      one, four = %w[1 4].map { train(plain, "--ranks", _1, "--device", device).first }
      losses = [one, four].map { _1.scan(/loss (\S+)/).flatten.map(&:to_f) }
      expect(losses.last).to match(losses.first.map { be_within(1e-4).of(_1) }).and have_attributes(size: 4)
      expect(four[/accuracy ([\d.]+)%/, 1].to_f).to be >= 95
    end

    it "ends with the same bits on device #{device} under the launcher as in one process", metadata do
      outputs = [[], [File.join(ROOT, "exe/ignis-collective"), "run", "-n", "4"]].map { train(plain, "--device", device, launcher: _1).first }
      expect(outputs.uniq).to match([/^weights \h{16}$/])
    end
  end

  it "goes on with three equal networks when rank 0 is killed under a launcher that does not replace it" do
    launcher = [File.join(ROOT, "exe/ignis-collective"), "run", "-n", "4", "--keep-going"]
    out, = train(plain, "--victim", "0", "--at", "5", launcher:, example: "elastic")
    expect(out).to include("lost rank 0; 3 ranks go on from step 5")
    expect(out.scan(/^weights \h+/).tally.values).to eq([3])
    expect(out[/accuracy ([\d.]+)%/, 1].to_f).to be >= 95
  end

  it "has the launcher replace a rank, and ends with four equal networks" do
    launcher = [File.join(ROOT, "exe/ignis-collective"), "run", "-n", "4", "--replace"]
    out, _, status = train(plain, "--victim", "0", "--at", "5", "--wait", "25", launcher:, example: "elastic")
    expect([out.scan(/^weights \h+/).tally.values, status.success?]).to eq([[4], true])
  end

  # The short run has ended before a process can start.
  { "during training" => %w[0 1000], "at the end" => %w[2 4] }.each do |time, (victim, epochs)|
    it "replaces rank #{victim} #{time} with pauses of under a second, and ends with four equal networks" do
      out, _, status = train(plain, "--victim", victim, "--at", "5", "--epochs", epochs, "--wait", "25", example: "elastic")
      expect(out).to include("lost rank #{victim}; 3 ranks go on from step 5")
      expect(out[/admitted rank 3; 4 ranks go on from step (\d+)/, 1].to_i).to be_between(6, 2999)
      expect(out.scan(/pause of (\S+) s/).flatten.map(&:to_f)).to match([be < 1, be < 1])
      expect(out.scan(/^weights \h+/).tally.values).to eq([4])
      expect(out[/accuracy ([\d.]+)%/, 1].to_f).to be >= 95
      expect(status).to be_success
    end
  end

  it "reads the same table from a file that was saved another way" do
    variants = ["a,b,c,d,e,label\n#{plain}", "0,1,2,3,4,5\n#{plain}", plain.tr(",", ";"), plain.tr(",.", ";,"),
                plain.gsub("\n", "\r\n"), "\uFEFF#{plain}", "\n#{plain.gsub("\n", "\n\n")}", "\uFEFF#{plain}".encode("UTF-16LE")]
    expect([plain, *variants].map { train(_1, "--device", "cpu").first }.uniq).to match([/accuracy/])
  end

  it "names a bad cell, even in the first row" do
    { plain.sub(/\A[^,]+/, "#N/A") => %r{line 1, column 1: "#N/A"}, "\n#{plain}1,2,,4,5,0\n" => /line 205, column 3: an empty cell/,
      "#{plain}1,2,3\n" => /line 204: 3 cells, where other rows have 6/, "a,b\n" => /no rows/ }.each do |text, message|
      expect(train(text)).to match(["", message, have_attributes(exitstatus: 1)])
    end
  end
end
