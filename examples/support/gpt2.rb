# frozen_string_literal: true

# GPT-2 without dropout. Its tensors have the names and shapes of Hugging Face's.
class GPT2 < Torch::NN::Module
  # A linear layer whose weight has a row an input.
  class Projection < Torch::NN::Module
    def initialize(inputs, outputs)
      super()
      @weight = Torch::NN::Parameter.new(Torch.randn(inputs, outputs) * 0.02)
      @bias = Torch::NN::Parameter.new(Torch.zeros(outputs))
    end

    def forward(input) = Torch::NN::F.linear(input, @weight.t, @bias)
  end

  # Each token looks at those up to itself.
  class Attention < Torch::NN::Module
    def initialize(width, heads)
      super()
      @heads = heads
      @c_attn = Projection.new(width, 3 * width)
      @c_proj = Projection.new(width, width)
    end

    def forward(input)
      rows, length, width = input.shape
      parts = @c_attn.call(input).view([rows, length, 3, @heads, width / @heads]).permute([2, 0, 3, 1, 4]).unbind(0)
      mixed = Torch::NN.scaled_dot_product_attention(*parts, is_causal: true)
      @c_proj.call(mixed.transpose(1, 2).reshape(input.shape))
    end
  end

  # The two layers that work on each token alone.
  class FeedForward < Torch::NN::Module
    def initialize(width)
      super()
      @c_fc = Projection.new(width, 4 * width)
      @c_proj = Projection.new(4 * width, width)
    end

    def forward(input) = @c_proj.call(Torch::NN::F.gelu(@c_fc.call(input), approximate: "tanh"))
  end

  # One layer of the transformer.
  class Block < Torch::NN::Module
    def initialize(width, heads)
      super()
      @ln_1 = Torch::NN::LayerNorm.new(width) # rubocop:disable Naming/VariableNumber
      @attn = Attention.new(width, heads)
      @ln_2 = Torch::NN::LayerNorm.new(width) # rubocop:disable Naming/VariableNumber
      @mlp = FeedForward.new(width)
    end

    def forward(input)
      attended = input + @attn.call(@ln_1.call(input))
      attended + @mlp.call(@ln_2.call(attended))
    end
  end

  SMALL = { "vocab_size" => 50_257, "n_positions" => 1024, "n_embd" => 768, "n_head" => 12, "n_layer" => 12 }.freeze

  # +config+ has the keys of SMALL, as a config.json does.
  def initialize(config = SMALL)
    super()
    tokens, positions, width, heads, layers = config.fetch_values(*SMALL.keys)
    @wte = Torch::NN::Embedding.new(tokens, width)
    @wpe = Torch::NN::Embedding.new(positions, width)
    [@wte, @wpe].each { |table| table.weight.data.mul!(0.02) }
    @h = Torch::NN::ModuleList.new(Array.new(layers) { Block.new(width, heads) })
    @ln_f = Torch::NN::LayerNorm.new(width)
  end

  # Takes the tensors of a model.safetensors.
  def load_pretrained(tensors)
    load_state_dict(tensors.transform_keys { |name| name.delete_prefix("transformer.") }.slice(*state_dict.keys))
  end

  # The mean loss of predicting each token of the rows from those before it.
  def forward(rows)
    length = rows.size(1) - 1
    table, places = [@wte, @wpe].map { |embedding| embedding.parameters.first }
    hidden = @wte.call(rows.narrow(1, 0, length)) + places.narrow(0, 0, length)
    @h.each { |block| hidden = block.call(hidden) }
    scores = @ln_f.call(hidden).matmul(table.t)
    Torch::NN::F.cross_entropy(scores.flatten(0, 1), rows.narrow(1, 1, length).flatten)
  end
end
