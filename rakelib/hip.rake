# frozen_string_literal: true

require_relative "native/debian"

# AMD's real headers and runtime, which the binding is checked against. Neither needs a GPU.
module Rocm
  extend Rake::FileUtilsExt

  # Debian 12 has only HIP 5. These come from its unstable suite, and are unpacked, not installed.
  HEADERS = %w[libamdhip64-dev libhsa-runtime-dev libamd-smi-dev].freeze

  module_function

  def possible? = Precompiled.possible? && Precompiled::Debian.possible?

  # Where the oldest runtime that the gem takes is installed.
  def runtime
    prefix = File.join(Precompiled::CACHE, "hip-6.3")
    sh(*%w[micromamba create -y -q -c conda-forge hip-runtime-amd=6.3 -p], prefix) unless File.directory?(prefix)
    prefix
  end

  def headers
    folder = File.join(Precompiled::CACHE, "rocm-headers")
    Precompiled::Debian.unpack(folder, "sid", "amd64", HEADERS, alone: true)
    File.join(folder, "usr/include")
  end
end

namespace :hip do
  desc "Check the bindings of HIP and AMD SMI against AMD's headers, and against conda-forge's HIP 6.3"
  task :check do
    unless ENV["CI"] || Rocm.possible?
      next warn("Skipped: AMD's headers and runtime come through Debian and micromamba")
    end

    env = { "ROCM_PATH" => Rocm.runtime, "CPATH" => Rocm.headers }
    sh env, "cargo test -p ignis-sys --locked --lib -- --ignored hip::sys amd_smi::sys"
  end
end
