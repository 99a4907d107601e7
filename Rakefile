# frozen_string_literal: true

require "rake/extensiontask"
require "rspec/core/rake_task"

Rake::ExtensionTask.new("ignis_collective") do |extension|
  extension.lib_dir = "lib/ignis/collective"
  extension.source_pattern = "../../{Cargo.{toml,lock},ext/*/Cargo.toml,ext/*/src/**/*.rs,kernels/ptx/*.ptx}"
end

RSpec::Core::RakeTask.new(spec: :compile)

task default: :spec
