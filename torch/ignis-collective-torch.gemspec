# frozen_string_literal: true

require_relative "../lib/ignis/collective/version"

Gem::Specification.new do |spec|
  spec.name = "ignis-collective-torch"
  spec.version = Ignis::Collective::VERSION
  spec.authors = ["The ignis-collective maintainers"]
  spec.summary = "The hooks into LibTorch's autograd that ignis-collective needs and Torch.rb lacks"
  spec.description = "Lets ignis-collective average gradients during backward, differentiate its collectives, and " \
                     "save Torch's random generators."
  spec.license = "MIT"
  spec.required_ruby_version = ">= 3.1"
  spec.metadata["rubygems_mfa_required"] = "true"

  spec.files = Dir.glob(%w[lib/**/*.rb sig/*.rbs ext/**/*.{rb,cpp}], base: __dir__)
  spec.extensions = ["ext/ignis_collective_torch/extconf.rb"]
  spec.add_dependency "ignis-collective", Ignis::Collective::VERSION
  spec.add_dependency "rice"
  spec.add_dependency "torch-rb", ">= 0.23"
end
