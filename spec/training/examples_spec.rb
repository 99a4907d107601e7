# frozen_string_literal: true

require "json"

RSpec.describe "The training examples", :slow, needs: %i[torch torch_hooks] do
  let(:folder) { Dir.mktmpdir }

  before do
    File.write("#{folder}/config.json", JSON.generate(vocab_size: 50, n_positions: 8, n_embd: 16, n_head: 2, n_layer: 2))
    File.write("#{folder}/tokens.txt", Array.new(8 * 41) { ((_1 * _1) + 3) % 50 }.join(" "))
  end

  after { FileUtils.rm_rf(folder) }

  def gpt2(ranks, *flags)
    ruby(File.join(ROOT, "exe/ignis-collective"), "run", "-n", ranks.to_s, File.join(ROOT, "examples/gpt2.rb"), folder, "#{folder}/tokens.txt",
         *%w[--seeded --verbose --length 8 --batch 10 --lr 0.01], *flags)
  end

  def steps(...) = gpt2(...).first.scan(/loss (\S+) +rows (\S+)/).map { |loss, rows| [loss.to_f, rows.split(",").map(&:to_i)] }

  { "cpu" => {}, "cuda" => { gpus: 1 } }.each do |device, metadata|
    it "trains GPT-2 on #{device} on four ranks and then three as on one, and sees each row once", metadata do
      alone = steps(1, "--device", device, *%W[--steps 7 --checkpoint #{folder}/alone])
      shared = { 4 => 2, 3 => 7 }.flat_map do |ranks, last|
        steps(ranks, *%W[--device #{device} --overlap --steps #{last} --checkpoint #{folder}/shared])
      end
      expect(shared).to match(alone.map { |loss, rows| [be_within(1e-4).of(loss), rows] }).and have_attributes(size: 7)
      expect(shared.first(5).flat_map(&:last)).to match_array([*0...41])
    end

    it "gives a tensor-parallel network on #{device} one process's gradients", metadata do
      expect(Float(ruby(File.join(ROOT, "examples/tensor_parallel.rb"), device).first[/\S+$/])).to be < 1e-5
    end
  end

  it "names a word that is no token id" do
    File.write("#{folder}/tokens.txt", "1 2 three")
    expect(gpt2(1)[1]).to include('"three", which is no id below 50')
  end
end
