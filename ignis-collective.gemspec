# frozen_string_literal: true

require_relative "lib/ignis/collective/version"

Gem::Specification.new do |spec|
  spec.name = "ignis-collective"
  spec.version = Ignis::Collective::VERSION
  spec.authors = ["The ignis-collective maintainers"]
  spec.summary = "All-reduce and the other collectives for Ruby, on GPUs and in host memory"
  spec.description = "Moves and reduces tensors between ranks on GPUs or in host memory, as NCCL does."
  spec.license = "MIT"
  spec.required_ruby_version = ">= 3.1"
  spec.metadata["rubygems_mfa_required"] = "true"

  patterns = %w[lib/**/*.rb sig/**/*.rbs exe/* docs/**/*.{md,svg} examples/**/*.rb README.md CHANGELOG.md LICENSE
                Cargo.{toml,lock} ext/*/{Cargo.toml,extconf.rb,build.rs} ext/*/src/**/*.rs
                kernels/**/*.{cu,cuh,tar}]
  spec.files = Dir.glob(patterns, base: __dir__)
  spec.bindir = "exe"
  spec.executables = ["ignis-collective"]
  spec.extensions = ["ext/ignis_collective/extconf.rb"]
end
