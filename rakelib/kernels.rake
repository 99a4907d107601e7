# frozen_string_literal: true

require "etc"
require "tmpdir"

# Compiles kernels/*.cu to the PTX that the extension embeds.
module Kernels
  SOURCE = File.expand_path("../kernels", __dir__)
  PTX = File.join(SOURCE, "ptx")
  ELEMENTS = %w[Float64 Float32 Float16 BFloat16 Float8E4M3 Float8E5M2
                Int64 Int32 Int16 Int8 UInt64 UInt32 UInt16 UInt8 Bytes].freeze
  HOPPER_ELEMENTS = %w[BFloat16 Float8E4M3 Float8E5M2].freeze
  NARROW_FLOATS = ["Float16", *HOPPER_ELEMENTS].freeze
  VARIANTS = ELEMENTS.product([70]) + HOPPER_ELEMENTS.product([90])
  # Source, element and architecture of each module.
  MODULES = [["spill", "Bytes", 70], ["convert", "BFloat16", 70], *["mixed"].product(NARROW_FLOATS, [70]),
             *%w[aligned direct plan packets].product(VARIANTS).map(&:flatten)].freeze
  MISSING = "nvcc 12.4 is missing: install micromamba and run bin/setup --release, or set NVCC"

  module_function

  def nvcc
    ENV.fetch("NVCC") { `#{File.expand_path("../bin/nvcc-path", __dir__)}`.chomp }
  end

  def build(folder)
    compiler = nvcc
    abort MISSING unless File.executable?(compiler)
    queue = Queue.new(MODULES).close
    workers = Array.new(Etc.nprocessors) do
      Thread.new { while (job = queue.pop) do compile(compiler, folder, *job) end }
    end
    workers.each(&:join)
  end

  # Contraction stays off so that the GPU rounds where the host does. Comments hold only the compiler's
  # build number and markers around inline assembly.
  def compile(compiler, folder, source, element, arch)
    path = File.join(folder, "#{source}_#{element}_#{arch}.ptx")
    system(compiler, "-ccbin", "g++", "-std=c++17", "-ptx", "-arch=compute_#{arch}", "-fmad=false",
           "-Werror", "all-warnings", "-Icuda", "-DELEMENT=#{element}", "#{source}.cu", "-o", path,
           chdir: SOURCE, exception: true)
    File.write(path, File.readlines(path).grep_v(%r{\A\s*(//.*)?\n\z}).join)
  end

  def contents(folder)
    Dir.children(folder).to_h { |name| [name, File.read(File.join(folder, name))] }
  end
end

desc "Regenerate kernels/ptx from the CUDA sources"
task :kernels do
  Dir.mktmpdir do |folder|
    Kernels.build(folder)
    rm_rf Kernels::PTX
    cp_r folder, Kernels::PTX
    chmod 0o755, Kernels::PTX
  end
end

namespace :kernels do
  desc "Fail if kernels/ptx is not what the CUDA sources compile to"
  task :check do
    next warn("Skipped the PTX check: #{Kernels::MISSING}") unless ENV["CI"] || File.executable?(Kernels.nvcc)

    Dir.mktmpdir do |folder|
      Kernels.build(folder)
      fresh, stored = [folder, Kernels::PTX].map { |path| Kernels.contents(path) }
      stale = (fresh.keys | stored.keys).reject { |name| fresh[name] == stored[name] }
      abort "Stale PTX (run `rake kernels`): #{stale.sort.join(", ")}" unless stale.empty?
    end
  end
end
