# frozen_string_literal: true

# Compiles the kernels for AMD's GPUs, to an archive like that of kernels.rake. AMD has no counterpart of PTX, so each
# module has a code object for each target.
module HipKernels
  ARCHIVE = File.join(Kernels::SOURCE, "hip.tar")
  TARGETS = %w[gfx90a gfx942 gfx1100].freeze
  # Source, element and target of each code object. The sources are those that every NVIDIA GPU loads.
  MODULES = Kernels::MODULES.select { _1.last == 70 }.map { _1.first(2) }.product(TARGETS).map(&:flatten).freeze
  # Contraction stays off so that the GPU rounds where the host does. The last two keep the output reproducible.
  FLAGS = %w[-x hip --cuda-device-only --no-gpu-bundle-output -nogpulib -nogpuinc -mcode-object-version=5 -std=c++17 -O2
             -ffp-contract=off -Werror -Ihip -fuse-cuid=none -fno-ident].freeze
  # See hip/vendor.cuh.
  FLAGS_OF_SOURCE = { "message" => ["-DFIRST_WARPS_RUN_APART"] }.freeze
  MISSING = "clang 19 is missing: run bin/setup --release, or set HIP_CLANG"

  module_function

  def clang = ENV.fetch("HIP_CLANG", "clang-19")

  def can_compile? = system(clang, "--version", out: File::NULL)

  def sources_hash
    Digest::SHA256.hexdigest([FLAGS, FLAGS_OF_SOURCE.to_a, MODULES, Kernels.sources(without: "cuda")].join("\0"))
  end

  # Each source for each target, with the elements taking turns.
  def sample
    MODULES.group_by { |source, _, target| [source, target] }.values.map.with_index { |all, turn| all[turn % all.size] }
  end

  # The code objects, by the names of their entries.
  def build(modules)
    abort MISSING unless can_compile?
    Kernels.compile_all(modules) { |job| compile(*job) }
  end

  def compile(source, element, target)
    name = "#{source}_#{element}"
    Dir.mktmpdir do |folder|
      path = File.join(folder, "out.co")
      system(clang, *FLAGS, *FLAGS_OF_SOURCE[source], "--offload-arch=#{target}", "-DELEMENT=#{element}",
             "-DMODULE=#{name.inspect}", "#{source}.cu", "-o", path, chdir: Kernels::SOURCE, exception: true)
      ["#{name}_#{target}.co.gz", File.binread(path)]
    end
  end
end

desc "Regenerate kernels/hip.tar too"
task kernels: "kernels:hip"

namespace :kernels do
  desc "Regenerate kernels/hip.tar alone"
  task(:hip) { Kernels.store(HipKernels.build(HipKernels::MODULES), HipKernels::ARCHIVE, HipKernels.sources_hash) }

  task :hash do
    is_current = Kernels.stored(HipKernels::ARCHIVE)[Kernels::HASH_ENTRY] == HipKernels.sources_hash
    abort "kernels/hip.tar is stale: run `rake kernels:hip`" unless is_current
  end

  desc "Fail if a sample of kernels/hip.tar, or with ALL=1 all of it, is not what the sources compile to"
  task check_hip: :hash do
    unless ENV["CI"] || HipKernels.can_compile?
      next warn("Skipped the check of the code objects: #{HipKernels::MISSING}")
    end

    stored = Kernels.stored(HipKernels::ARCHIVE)
    fresh = HipKernels.build(ENV["ALL"] ? HipKernels::MODULES : HipKernels.sample)
    stale = fresh.keys.reject { |name| stored.key?(name) && Zlib.gunzip(stored[name]).b == fresh[name] }
    abort "Stale code objects (run `rake kernels:hip`): #{stale.join(", ")}" unless stale.empty?
  end

  task check: :check_hip
end
