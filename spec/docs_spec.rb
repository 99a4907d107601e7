# frozen_string_literal: true

RSpec.describe "The documentation's examples", :slow do
  # Each `code # => value` line becomes a check that prints "ok" or what it got.
  def checked(source)
    source.gsub(/^( *)(\S.*?) +# => (.*)$/) do
      indent, code, expected = Regexp.last_match.captures
      "#{indent}(#{code}).then { |got| puts got == (#{expected}) ? :ok : got.inspect }"
    end
  end

  Dir.glob("{README.md,docs/*.md}", base: ROOT).each do |page|
    File.read(File.join(ROOT, page), encoding: "UTF-8").scan(/^```ruby\n(.*?)^```/m).flatten.each.with_index(1) do |source, number|
      needs = Libraries::PATHS.select { |_, path| source.include?("require #{path.inspect}") }.keys
      metadata = source.include?("gpu_ids:") ? { gpus: 1, needs: } : { needs: }
      it "runs example #{number} of #{page}", metadata do
        output = script_output("require 'ignis-collective'; C = Ignis::Collective\n#{checked(source)}")
        expect(output.lines(chomp: true)).to eq(["ok"] * [source.scan("# =>").size, 1].max)
      end
    end
  end
end
