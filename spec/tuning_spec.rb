# frozen_string_literal: true

RSpec.describe "Tuning" do
  include Command

  let(:folder) { Dir.mktmpdir }
  let(:path) { File.join(folder, "tuning.json") }
  # For three processes as three hosts. The cost model would choose neither winner.
  let(:stored) { File.join(ROOT, "spec/fixtures/tuning/version_1.json") }

  after { FileUtils.rm_r(folder) }

  def entries = JSON.parse(File.read(path))["entries"]
  def tune(line) = run("tune #{line} --device cpu -b 16K -e 64K -n 1 -w 0 -o #{path}")

  it "saves the fastest at each size, and keeps what other runs have saved" do
    FileUtils.cp(stored, path)
    expect([tune("--ranks 2"), tune("all_gather --ranks 2")]).to all(match([0, /stays :direct/, ""]))
    expect(entries.first).to eq(JSON.parse(File.read(stored))["entries"].first)
    expect(entries.drop(1).to_h { |entry| [entry["collective"], entry["winners"].map { _1["bytes"] >> 10 }] })
      .to eq(%w[all_reduce broadcast reduce reduce_scatter].product([[16, 64]]).to_h.merge("all_gather" => [8, 32]))
    expect(entries.drop(1).flat_map { _1["winners"] }).to all(satisfy { _1["us"][_1["algorithm"]] * 0.95 <= _1["us"].values.min })
  end

  context "with a host each", Helpers::HOST_MODES.first.metadata do
    let(:choices) { "[1 << 16, 1 << 26].map { comm.explain(:all_reduce, bytes: _1)[:algorithm] }" }

    it "has :auto take the winners that tune has saved" do
      expect(tune("all_reduce --processes 3 --hosts 3")).to match([0, /Set IGNIS_TUNING=#{path}/, ""])
      File.write(path, "\uFEFF#{File.read(path).gsub(/"algorithm": "\w+"/, '"algorithm": "tree"').gsub("\n", "\r\n")}")
      expect(crew_of(3, env: { "IGNIS_TUNING" => path }).run(choices)).to all(eq(%i[tree tree]))
    end

    it "takes the nearest size of a file of version 1, and keeps the promises of arithmetic" do
      crew = crew_of(3, env: { "IGNIS_TUNING" => stored })
      expect(crew.run(choices)).to all(eq(%i[double_binary_tree tree]))
      expect(crew.run("comm.all_reduce(buffer([rank == 0 ? 256 : 1] * 30_000, dtype: :bfloat16)).to_a.uniq")).to all(eq([258]))
      expect(crew.run("comm.explain(:all_reduce, bytes: 1 << 20, dtype: :int8, op: :avg)[:algorithm]")).to all(eq(:direct))
      expect(crew.run("comm.destroy!; @comm = open_communicator(reproducible: true); #{choices}")).to all(eq(%i[direct direct]))
      expect(crew.run("comm.destroy!; @comm = open_communicator(2); #{choices}")).to all(end_with(:ring))
    end

    it "must be the same in all processes" do
      expect(crew_of(2) { { "IGNIS_TUNING" => (stored if _1.zero?) } }.try("comm")).to all(have_raised("MismatchError", /IGNIS_TUNING/))
    end
  end

  it "leaves ranks that share one memory to :direct" do
    tune("all_reduce --ranks 3")
    File.write(path, File.read(path).gsub('"algorithm": "direct"', '"algorithm": "ring"'))
    expect(communicator(3, env: { "IGNIS_TUNING" => path }).explain(:all_reduce, bytes: 1 << 16)).to include(algorithm: :direct)
  end

  it "refuses a file that it cannot use, and does not write over it", :bad_input do
    good = File.read(stored)
    { good[0, 90] => /malformed/, "{}" => /not a tuning file/, good.sub('"version": 1', '"version": 2') => /version 2/,
      good.sub('"algorithm": "tree"', '"algorithm": "spiral"') => /spiral/ }.each do |text, cause|
      File.write(path, text)
      expect { communicator(2, env: { "IGNIS_TUNING" => path }) }.to raise_error(ArgumentError, /IGNIS_TUNING.*#{cause}/)
      expect([tune("").values_at(0, 2), File.read(path)]).to match([[2, cause], text])
    end
    expect { communicator(2, env: { "IGNIS_TUNING" => "#{path}.none" }) }.to raise_error(ArgumentError, /cannot be read/)
  end
end
