# frozen_string_literal: true

require "digest"
require "etc"
require "rubygems/package"
require "stringio"
require "tmpdir"
require "zlib"

# Compiles kernels/*.cu to the archive of PTX that the extension embeds. It is a tar of each module in gzip, so that
# the extension inflates only those that it loads, and of a hash of the sources.
module Kernels
  SOURCE = File.expand_path("../kernels", __dir__)
  ARCHIVE = File.join(SOURCE, "cuda.tar")
  HASH_ENTRY = "sources.sha256"
  ELEMENTS = %w[Float64 Float32 Float16 BFloat16 Float8E4M3 Float8E5M2
                Int64 Int32 Int16 Int8 UInt64 UInt32 UInt16 UInt8 Bytes].freeze
  HOPPER_ELEMENTS = %w[BFloat16 Float8E4M3 Float8E5M2].freeze
  NARROW_FLOATS = ["Float16", *HOPPER_ELEMENTS].freeze
  SWITCH_ELEMENTS = %w[Float64 Float32 Float16 BFloat16 Int64 Int32 UInt64 UInt32 Bytes].freeze
  VARIANTS = ELEMENTS.product([70]) + HOPPER_ELEMENTS.product([90])
  # Source, element and architecture of each module.
  MODULES = [*%w[spill checksum served transform].product(["Bytes"], [70]), ["convert", "BFloat16", 70],
             *["mixed"].product(NARROW_FLOATS, [70]),
             *%w[aligned direct plan packets].product(VARIANTS).map(&:flatten),
             *%w[eager slots].product(ELEMENTS, [70, 90]), *["message"].product(["Bytes"], [70, 90]),
             *["multicast"].product(SWITCH_ELEMENTS, [90])].freeze
  # Contraction stays off so that the GPU rounds where the host does.
  FLAGS = %w[-ccbin g++ -std=c++17 -ptx -fmad=false -Werror all-warnings -Icuda].freeze
  MISSING = "nvcc 12.4 is missing: install micromamba and run bin/setup --release, or set NVCC"

  module_function

  def nvcc
    ENV.fetch("NVCC") { `#{File.expand_path("../bin/nvcc-path", __dir__)}`.chomp }
  end

  # The name and the text of each source, but for those in the other vendor's folder.
  def sources(without:)
    names = Dir.glob("**/*.{cu,cuh}", base: SOURCE).reject { _1.start_with?("#{without}/") }
    names.map { |name| [name, File.binread(File.join(SOURCE, name))] }
  end

  def sources_hash = Digest::SHA256.hexdigest([FLAGS, MODULES, sources(without: "hip")].join("\0"))

  # The PTX of every module, by the name of its entry.
  def build
    compiler = nvcc
    abort MISSING unless File.executable?(compiler)
    compile_all(MODULES) { |job| compile(compiler, *job) }
  end

  # The block compiles a job, and returns the name of its entry and the contents.
  def compile_all(jobs)
    queue = Queue.new(jobs).close
    workers = Array.new(Etc.nprocessors) do
      Thread.new([]) do |compiled|
        while (job = queue.pop) do compiled << yield(job) end
        compiled
      end
    end
    workers.flat_map(&:value).sort.to_h
  end

  # The compiler's comments hold only its build number and markers around inline assembly. Ours names the module, for
  # the stand-in.
  def compile(compiler, source, element, arch)
    name = "#{source}_#{element}_#{arch}"
    Dir.mktmpdir do |folder|
      path = File.join(folder, "out.ptx")
      system(compiler, *FLAGS, "-arch=compute_#{arch}", "-DELEMENT=#{element}", "#{source}.cu", "-o", path,
             chdir: SOURCE, exception: true)
      ["#{name}.ptx.gz", ["// #{name}\n", *File.readlines(path).grep_v(%r{\A\s*(//.*)?\n\z})].join]
    end
  end

  # Only a GPU's driver would otherwise find a mistake in an instruction that is written by hand.
  def assemble(ptx)
    Dir.mktmpdir do |folder|
      File.write(File.join(folder, "in.ptx"), ptx)
      system(File.join(File.dirname(nvcc), "ptxas"), "-arch=sm_90", "-Werror", "in.ptx", chdir: folder, exception: true)
    end
  end

  # No time goes in, so the same sources give the same bytes.
  def store(modules, archive = ARCHIVE, hash = sources_hash)
    entries = { HASH_ENTRY => hash }.merge(modules.transform_values { gzip(_1) })
    ENV["SOURCE_DATE_EPOCH"] = "0"
    File.open(archive, "wb") do |file|
      Gem::Package::TarWriter.new(file) do |tar|
        entries.each { |name, bytes| tar.add_file_simple(name, 0o644, bytes.bytesize) { _1.write(bytes) } }
      end
    end
  end

  def gzip(text)
    Zlib::GzipWriter.wrap(StringIO.new, Zlib::BEST_COMPRESSION) do |writer|
      writer.mtime = 0
      writer.write(text)
      writer.finish.string
    end
  end

  def stored(archive = ARCHIVE)
    File.open(archive, "rb") { |file| Gem::Package::TarReader.new(file).to_h { [_1.full_name, _1.read] } }
  end
end

desc "Regenerate kernels/cuda.tar from the CUDA sources"
task(:kernels) { Kernels.store(Kernels.build) }

namespace :kernels do
  desc "Fail if the CUDA sources have changed since kernels/cuda.tar was made"
  task :hash do
    is_current = Kernels.stored[Kernels::HASH_ENTRY] == Kernels.sources_hash
    abort "kernels/cuda.tar is stale: run `rake kernels`" unless is_current
  end

  desc "Fail if kernels/cuda.tar is not what the CUDA sources compile to, or its multicast does not assemble"
  task check: :hash do
    next warn("Skipped the PTX check: #{Kernels::MISSING}") unless ENV["CI"] || File.executable?(Kernels.nvcc)

    fresh = Kernels.build
    stored = Kernels.stored.except(Kernels::HASH_ENTRY).transform_values { Zlib.gunzip(_1) }
    stale = (fresh.keys | stored.keys).reject { |name| fresh[name] == stored[name] }
    abort "Stale PTX (run `rake kernels`): #{stale.sort.join(", ")}" unless stale.empty?
    stored.each { |name, ptx| Kernels.assemble(ptx) if name.start_with?("multicast") }
  end
end
