# frozen_string_literal: true

# Writes a Makefile that builds the extension and libnccl.so.2 with cargo, for RubyGems, Bundler and Rake. With --dev,
# the build is incremental and less optimized. Cargo's CARGO_BUILD_TARGET makes it a build for another processor.

require "fileutils"
require "rbconfig"
require "shellwords"

root = File.expand_path("../..", __dir__)
needed_rust = File.read(File.join(root, "Cargo.toml"))[/^rust-version = "(.*)"/, 1]
rust_advice = "install Rust #{needed_rust} or later (https://rustup.rs, or `apt-get install cargo-web` on Debian 12)"

def missing(what, advice)
  abort "ignis-collective needs #{what}: #{advice}."
end

def find_program(name, *extra_folders)
  folders = name.include?("/") ? [""] : ENV.fetch("PATH", "").split(File::PATH_SEPARATOR) + extra_folders
  folders.map { |folder| File.expand_path(name, folder) }.find { |path| File.file?(path) && File.executable?(path) }
end

# The places that bindgen looks in.
def libclang?
  chosen = ENV.fetch("LIBCLANG_PATH", nil)
  return true if chosen && File.file?(chosen)

  usual = ["/usr/{,local/}lib*/{,*/,*/*/}", "/usr/local/llvm*/lib*/", *ENV.fetch("LD_LIBRARY_PATH", "").split(":")]
  usual << `llvm-config --libdir`.chomp if find_program("llvm-config")
  (chosen ? [chosen] : usual).any? { |folder| Dir.glob(File.join(folder, "libclang{,-[0-9]*}.so*")).any? }
end

missing("Linux", "it uses memfd and NVIDIA's Linux driver") unless RUBY_PLATFORM.include?("linux")
cargo = find_program(ENV.fetch("CARGO", "cargo"), File.join(ENV.fetch("CARGO_HOME", "~/.cargo"), "bin"))
missing("cargo", rust_advice) unless cargo
version = IO.popen([cargo, "--version"], &:read)[/\d+\.\d+/] || "0"
missing("a newer cargo than #{version}", rust_advice) if Gem::Version.new(version) < Gem::Version.new(needed_rust)
missing("libclang", "install libclang-dev (Debian) or clang-devel (Fedora), or set LIBCLANG_PATH") unless libclang?
missing("a C compiler", "install gcc") unless find_program("cc")
unless File.exist?(File.join(RbConfig::CONFIG["rubyhdrdir"], "ruby.h"))
  missing("Ruby's headers", "install ruby-dev (Debian, Ubuntu) or ruby-devel (Fedora)")
end

# RubyGems builds in place, and the hundreds of megabytes that cargo leaves would stay for good.
installing = File.identical?(Dir.pwd, __dir__)
target = installing ? File.join(__dir__, "target") : File.expand_path(ENV.fetch("CARGO_TARGET_DIR", "target"), root)
profile, profile_folder = ARGV.include?("--dev") ? %w[dev debug] : %w[release release]
results = File.join(target, *ENV.fetch("CARGO_BUILD_TARGET", nil), profile_folder)
escape = ->(text) { Shellwords.escape(text).gsub("$", "$$") }

# A Ruby built by a recent compiler includes this C23 header, which libclang has only from version 18.
FileUtils.mkdir_p("fallback")
File.write("fallback/stdckdint.h", %w[add sub mul].map do |operation|
  "#define ckd_#{operation}(result, a, b) __builtin_#{operation}_overflow(a, b, result)\n"
end.join)
clang_arguments = "#{ENV.fetch("BINDGEN_EXTRA_CLANG_ARGS", "")} -idirafter #{File.expand_path("fallback").shellescape}"

File.write("Makefile", <<~MAKE)
  sitearchdir = #{RbConfig::CONFIG["sitearchdir"]}
  target_prefix = /ignis/collective

  all:
  \tRUBY=#{escape[RbConfig.ruby]} BINDGEN_EXTRA_CLANG_ARGS=#{escape[clang_arguments]} \\
  \t  #{escape[cargo]} build --profile #{profile} --locked --package ignis_collective --package ignis-nccl \\
  \t  --manifest-path #{escape[File.join(root, "Cargo.toml")]} --target-dir #{escape[target]}
  \tcp #{escape[File.join(results, "libignis_collective.so")]} ignis_collective.so
  \tcp #{escape[File.join(results, "libnccl.so")]} libnccl.so.2
  #{"\trm -rf #{escape[target]}" if installing}

  install:
  \tmkdir -p "$(DESTDIR)$(sitearchdir)$(target_prefix)"
  \tinstall -m 755 ignis_collective.so libnccl.so.2 "$(DESTDIR)$(sitearchdir)$(target_prefix)"

  clean:
  \trm -f ignis_collective.so libnccl.so.2

  .PHONY: all install clean
MAKE
