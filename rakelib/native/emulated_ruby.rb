# frozen_string_literal: true

require "shellwords"
require_relative "debian"
require_relative "precompiled"

module Precompiled
  # Debian's Ruby for 64-bit Arm, unpacked in the cache and run by QEMU. Nothing is installed, and the kernel is not
  # told of QEMU: a script takes the place of Ruby's program, so that whatever starts `RbConfig.ruby` starts QEMU.
  module EmulatedRuby
    extend Rake::FileUtilsExt

    SUITES = { "3.1" => "bookworm", "3.3" => "trixie" }.freeze
    PACKAGES = %w[ruby ruby-ffi ruby-narray libucx0].freeze
    # Graviton 2's. It has no SVE and no pointer authentication, which are slow to emulate.
    PROCESSOR = "neoverse-n1"

    module_function

    # The path of the script.
    def for(version)
      suite = SUITES.fetch(version)
      root = File.join(CACHE, "aarch64", suite)
      Debian.unpack(root, suite, "arm64", PACKAGES) do |unpacked|
        ln_s "usr/lib", "#{unpacked}/lib" unless File.exist?("#{unpacked}/lib")
        mv "#{unpacked}/usr/bin/ruby#{version}", "#{unpacked}/usr/bin/ruby.aarch64"
      end
      "#{root}/usr/bin/ruby#{version}".tap { |path| File.write(path, script(root, version), perm: 0o755) }
    end

    # RbConfig takes its paths from the place of its own file, so Ruby must find that file by its real name.
    def script(root, version)
      library = "#{root}/usr/lib/aarch64-linux-gnu/ruby/#{version}.0"
      command = [qemu, "-cpu", PROCESSOR, "-L", root, "#{root}/usr/bin/ruby.aarch64", "-I", library]
      "#!/bin/sh\nexec #{command.shelljoin} \"$@\"\n"
    end

    # Debian 13's is linked statically, so it runs anywhere. That of conda-forge aborts when a forked child starts a
    # thread.
    def qemu
      folder = File.join(CACHE, "aarch64", "qemu-user")
      Debian.unpack(folder, "trixie", "amd64", %w[qemu-user]) do |unpacked|
        mv "#{unpacked}/usr/bin/qemu-aarch64", unpacked
        rm_r "#{unpacked}/usr"
      end
      File.join(folder, "qemu-aarch64")
    end
  end
end
