# frozen_string_literal: true

RSpec.describe "The engine's modules" do
  # From the bottom up, as docs/architecture.md lists them.
  layers = %w[lru set threads observe settings memory ipc topology exec peer_access tensor sharing bootstrap control transport communicator]
  source = File.join(ROOT, "ext/core/src")

  before { skip "the precompiled gem has no Rust source" unless Dir.exist?(source) }

  it "are all in the list of layers" do
    expect(Dir.glob("**/*.rs", base: source).map { _1[/\A\w+/] }.uniq).to match_array([*layers, "lib"])
  end

  layers.each_with_index do |layer, index|
    it "has #{layer} import only from the layers below it" do
      files = Dir["#{source}/#{layer}{.rs,/**/*.rs}"].reject { File.basename(_1) == "tests.rs" }
      imports = files.flat_map { File.read(_1).scan(/\bcrate::(\w+|\{[^}]*\})/) }.join(" ").scan(/\w+/)
      expect(imports & layers.drop(index + 1)).to eq([])
    end
  end
end
