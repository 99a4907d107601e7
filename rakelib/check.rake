# frozen_string_literal: true

desc "Run rustfmt, clippy and RuboCop"
task :lint do
  sh "cargo fmt --all --check"
  sh "cargo clippy --workspace --all-targets --locked -- -D warnings"
  sh "cargo fmt --manifest-path spec/stand_in/Cargo.toml --check"
  sh "cargo clippy --manifest-path spec/stand_in/Cargo.toml --target-dir tmp/stand_in --locked -- -D warnings"
  sh "rubocop"
end

desc "Run the engine's tests"
task :cargo_test do
  sh "cargo test --package ignis-core --locked"
end

desc "Run the host engine's contention tests under ThreadSanitizer"
task :threadcheck do
  sh "bin/threadcheck" do |passed, status|
    lacks_source = status.exitstatus == 3 && !ENV["CI"]
    lacks_source ? warn("Skipped ThreadSanitizer") : (passed || abort("bin/threadcheck failed"))
  end
end

desc "Validate sig/, and check it against the library while the specs run"
task types: :compile do
  ruby "-e", 'load Gem.bin_path("rbs", "rbs")', "--", "-I", "sig", "-r", "optparse", "validate", "--silent"
  checker = { "RBS_TEST_TARGET" => "Ignis::Collective,Ignis::Collective::*", "RBS_TEST_OPT" => "-I sig -r optparse",
              "RBS_TEST_LOGLEVEL" => "error" }
  # Specs of bad input break the types on purpose, and the checker's own work would distort the slow ones.
  sh checker, RbConfig.ruby, "-rrbs/test/setup", "-S", "rspec", "--tag", "~bad_input", "--tag", "~slow"
end

desc "Run every linter and test"
task check: %i[lint kernels:check cargo_test threadcheck types spec ucx:check native:check]
