# frozen_string_literal: true

require "shellwords"
require_relative "emulated_ruby"
require_relative "precompiled"

module Precompiled
  # Each platform has a name, the number that ELF gives its processor, the largest page that its kernels use, the
  # variables that make cargo build for it, and Rubies that run its gem.
  module X86
    module_function

    def platform = "x86_64-linux"
    def elf_machine = 62
    def largest_page = 4 << 10
    def ruby(version) = Precompiled.ruby_for(version)

    def build_variables
      packages = ["gcc_impl_linux-64", "sysroot_linux-64=#{GLIBC}"]
      gcc = Precompiled.conda("glibc-#{GLIBC}", "x86_64-conda-linux-gnu-gcc", *packages)
      { "CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER" => gcc, "CC" => gcc }
    end
  end

  # It is built on x86-64, with the headers of the Rubies there. Ruby's headers are the same for both processors but
  # for config.h, and nothing that differs there reaches the C interface.
  module Arm
    TARGET = "aarch64-unknown-linux-gnu"
    # The standard library for another processor must come from the same build as the compiler.
    RUST = "1.94"

    module_function

    def platform = "aarch64-linux"
    def elf_machine = 183
    def largest_page = 64 << 10
    def ruby(version) = EmulatedRuby.for(version)

    def build_variables
      packages = ["rust=#{RUST}", "rust-std-#{TARGET}", "gcc_impl_linux-aarch64", "sysroot_linux-aarch64=#{GLIBC}"]
      gcc = Precompiled.conda("aarch64/rust-#{RUST}-glibc-#{GLIBC}", "aarch64-conda-linux-gnu-gcc", *packages)
      programs = File.dirname(gcc)
      sysroot = File.expand_path("../aarch64-conda-linux-gnu/sysroot", programs)
      { "CARGO" => "#{programs}/cargo", "RUSTC" => "#{programs}/rustc", "CARGO_BUILD_TARGET" => TARGET,
        "CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER" => gcc, "CC_aarch64_unknown_linux_gnu" => gcc,
        "AR_aarch64_unknown_linux_gnu" => "#{programs}/aarch64-conda-linux-gnu-ar",
        "BINDGEN_EXTRA_CLANG_ARGS" => "--sysroot=#{sysroot.shellescape}" }
    end
  end
end
