# frozen_string_literal: true

# Other libraries that specs need. An example with `needs: :torch` is skipped where Torch.rb cannot be loaded.
module Libraries
  PATHS = { ffi: "ffi", narray: "narray", numo: "numo/narray", torch: "torch", torch_hooks: "ignis-collective-torch", arrow: "arrow" }.freeze

  def self.load(name)
    (@loaded ||= {}).fetch(name) do
      require PATHS.fetch(name)
      @loaded[name] = true
    rescue LoadError
      @loaded[name] = false
    end
  end
end
