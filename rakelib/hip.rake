# frozen_string_literal: true

require "tmpdir"

# AMD's real headers and runtime, which the binding is checked against. Neither needs a GPU.
module Rocm
  extend Rake::FileUtilsExt

  # Debian 12 has only HIP 5. These come from its unstable suite, and are unpacked, not installed.
  HEADERS = %w[libamdhip64-dev libhsa-runtime-dev libamd-smi-dev].freeze

  module_function

  def possible? = Precompiled.possible? && File.exist?("/etc/debian_version")

  # Where the oldest runtime that the gem takes is installed.
  def runtime
    prefix = File.join(Precompiled::CACHE, "hip-6.3")
    sh(*%w[micromamba create -y -q -c conda-forge hip-runtime-amd=6.3 -p], prefix) unless File.directory?(prefix)
    prefix
  end

  def headers
    folder = File.join(Precompiled::CACHE, "rocm-headers")
    Dir.mktmpdir { |work| unpack_headers(work, folder) } unless File.directory?(folder)
    File.join(folder, "usr/include")
  end

  # With lists of its own, from the mirror that this machine uses.
  def unpack_headers(work, folder)
    mirror = `apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian'`.lines.first.chomp
    File.write(File.join(work, "sources.list"), "deb #{mirror} sid main\n")
    empty, lists = mkdir(%w[empty lists].map { File.join(work, _1) })
    settings = { "Dir::Etc::SourceList" => "#{work}/sources.list", "Dir::Etc::SourceParts" => empty,
                 "Dir::State::Lists" => lists, "Dir::Cache" => work, "Acquire::Languages" => "none",
                 "Acquire::Retries" => 3, "APT::Sandbox::User" => "root" }
    apt = ["apt-get", "-qq", *settings.map { |name, value| "-o#{name}=#{value}" }]
    sh(*apt, "update")
    sh(*apt, "download", *HEADERS, chdir: work)
    Dir[File.join(work, "*.deb")].each { sh "dpkg-deb", "--extract", _1, File.join(work, "unpacked") }
    mv File.join(work, "unpacked"), folder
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
