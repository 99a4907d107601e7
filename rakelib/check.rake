# frozen_string_literal: true

# Runs RSpec on the examples that have any of the tags, and none of those with a ~.
rspec = lambda do |*tags, env: {}, ruby_options: []|
  sh env, RbConfig.ruby, *ruby_options, "-S", "rspec", *tags.flat_map { ["--tag", _1] }
end

clippy = "cargo clippy --workspace --all-targets --locked -- -D warnings"
cargo_test = "cargo test --workspace --exclude ignis_collective --locked"

desc "Run rustfmt, clippy, RuboCop and flake8"
task :lint do
  sh "cargo fmt --all --check"
  sh clippy
  sh "cargo fmt --manifest-path spec/stand_in/Cargo.toml --check"
  sh "cargo clippy --manifest-path spec/stand_in/Cargo.toml --target-dir tmp/stand_in --locked -- -D warnings"
  sh "rubocop"
  sh "flake8 --max-line-length 120 bench"
end

desc "Run the engine's tests"
task :cargo_test do
  sh cargo_test
end

desc "Run the host engine's contention tests under ThreadSanitizer"
task :threadcheck do
  sh "bin/threadcheck" do |passed, status|
    lacks_source = status.exitstatus == 3 && !ENV["CI"]
    lacks_source ? warn("Skipped ThreadSanitizer") : (passed || abort("bin/threadcheck failed"))
  end
end

desc "Validate sig/, and check it against the library while most specs run"
task types: :compile do
  signatures = %w[-I sig -I torch/sig -r optparse]
  ruby "-e", 'load Gem.bin_path("rbs", "rbs")', "--", *signatures, "validate", "--silent"
  checker = { "RBS_TEST_TARGET" => "Ignis::Collective,Ignis::Collective::*", "RBS_TEST_OPT" => signatures.join(" "),
              "RBS_TEST_LOGLEVEL" => "error" }
  rspec.call("~bad_input", "~slow", env: checker, ruby_options: ["-rrbs/test/setup"])
end

namespace :spec do
  desc "Run the specs that `types` leaves out: bad input breaks types on purpose, and slow ones would be distorted"
  task(untyped: :compile) { rspec.call("bad_input", "slow", "~release", "~stand_in") }

  desc "Run the GPU specs on the stand-in's machines"
  task(stand_in: :compile) { ruby "-S", "rspec", "spec/stand_in_spec.rb", "--tag", "~release" }

  desc "Install the source gem, by itself and through Bundler"
  task(:packaging) { ruby "-S", "rspec", "spec/packaging_spec.rb" }

  desc "Run the long specs on the stand-in, and its kernels under ThreadSanitizer"
  task stand_in_long: %i[stand_in_one_core stand_in_two_cores]
  task(stand_in_one_core: :compile) { ruby(*%w[-S rspec spec/stand_in_spec.rb --tag release --tag ~two_cores]) }
  task(stand_in_two_cores: :compile) { ruby(*%w[-S rspec spec/stand_in_spec.rb --tag two_cores]) }
end

desc "The everyday run: linters, types, the engine's tests, and one pass of the specs"
task check: %i[kernels:hash compile check:specs_and_builds lint cargo_test]

namespace :check do
  # The host specs keep only one core busy. The other compiles what `lint` and `cargo_test` need, which report any
  # error, and then runs the stand-in.
  task(:build_ahead) { [clippy, "#{cargo_test} --no-run"].each { system "nice -n 19 #{_1}", err: File::NULL } }
  task host_specs: %i[types spec:untyped]
  task builds_and_stand_in: %i[build_ahead spec:stand_in]
  multitask specs_and_builds: %i[host_specs builds_and_stand_in]

  # A release build keeps only one core busy, so the other has work meanwhile. Specs that need both come afterwards.
  task other_builds: %i[kernels:check hip:check spec:packaging threadcheck spec:stand_in_one_core]
  task gems: %i[native:prepare arm:check]
  multitask builds: %i[gems other_builds]

  desc "All that `check` leaves out: packaging, other Rubies, UCXs and launchers, sanitizers, RDMA, Arm"
  task release: %i[compile builds spec:stand_in_two_cores launchers:check ucx:check rdma:check native:check]
end
