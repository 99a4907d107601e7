# frozen_string_literal: true

require "rubygems/package"
require "tmpdir"

# The precompiled gem. Its Rubies and its linker come from conda-forge.
module Precompiled
  extend Rake::FileUtilsExt

  RUBIES = %w[3.1 3.2 3.3 3.4 4.0].freeze
  PLATFORM = "x86_64-linux"
  # Linked against this glibc, the extension loads with any later one.
  GLIBC = "2.17"
  ROOT = File.expand_path("..", __dir__)
  WORK = File.join(ROOT, "tmp/native")
  CACHE = File.join(ENV.fetch("XDG_CACHE_HOME", File.join(Dir.home, ".cache")), "ignis-collective")
  # Another Ruby must see nothing of this one's.
  BARE = ENV.keys.grep(/\A(BUNDLE|GEM_|RUBYOPT|RUBYLIB)/).to_h { |name| [name, nil] }.freeze
  MISSING = "the precompiled gem needs #{PLATFORM} and micromamba, which fetches its Rubies".freeze

  module_function

  def possible? = RUBY_PLATFORM.start_with?(PLATFORM) && system("micromamba", "--version", out: File::NULL)
  def source = Gem::Specification.load(File.join(ROOT, "ignis-collective.gemspec")).dup
  def path = File.join(ROOT, "pkg", "#{source.full_name}-#{PLATFORM}.gem")

  def conda(name, program, *packages)
    File.join(CACHE, name, "bin", program).tap do |path|
      next if File.executable?(path)

      sh "micromamba", "create", "-y", "-q", "-p", File.join(CACHE, name), "-c", "conda-forge", *packages
    end
  end

  def ruby_for(version) = conda("ruby-#{version}", "ruby", "ruby=#{version}")

  # All share one target folder, so only the binding is compiled again for each. Returns the folder of the results.
  def compile(version)
    linker = conda("glibc-#{GLIBC}", "x86_64-conda-linux-gnu-gcc", "gcc_impl_linux-64", "sysroot_linux-64=#{GLIBC}")
    env = BARE.merge("CARGO_TARGET_DIR" => File.join(WORK, "target"), "CARGO_PROFILE_RELEASE_STRIP" => "symbols",
                     "CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER" => linker, "CC" => linker)
    folder = mkdir_p(File.join(WORK, "build")).first
    sh env, ruby_for(version), File.join(ROOT, "ext/ignis_collective/extconf.rb"), chdir: folder
    sh env, "make", chdir: folder
    folder
  end

  def specification
    source.tap do |spec|
      spec.platform = PLATFORM
      spec.extensions = []
      spec.files = spec.files.grep_v(%r{\A(ext/|kernels/|Cargo\.)})
      spec.required_ruby_version = [">= #{RUBIES.first}", "< #{RUBIES.last.succ}.dev"]
    end
  end

  # In a copy of the files: in lib/, these extensions would hide the one that `rake compile` builds.
  def build
    abort "Cannot build: #{MISSING}." unless possible?
    spec = specification
    Dir.mktmpdir do |stage|
      sh "cp", "--parents", *spec.files, stage, chdir: ROOT, verbose: false
      RUBIES.each do |version|
        built = compile(version)
        libraries(version).each { |file| install_into(File.join(stage, file), built) }
        spec.files |= libraries(version)
      end
      Dir.chdir(stage) { Gem::Package.build(spec, false, false, path.tap { mkdir_p File.dirname(_1) }) }
    end
  end

  def libraries(version) = ["#{version}/ignis_collective.so", "libnccl.so.2"].map { "lib/ignis/collective/#{_1}" }

  def install_into(path, built)
    install File.join(built, File.basename(path)), mkdir_p(File.dirname(path)).first, mode: 0o755
  end

  # Installs and runs it with nothing but Ruby on the PATH. Yields the installed gem's folder.
  def try(version)
    Dir.mktmpdir do |home|
      ruby = ruby_for(version)
      env = BARE.merge("GEM_HOME" => home, "PATH" => File.join(home, "bin"))
      sh env, ruby, File.join(File.dirname(ruby), "gem"), "install", "--local", "--no-document",
         "--install-dir", home, "--bindir", env["PATH"], path
      sh env, ruby, "#{home}/bin/ignis-collective", *%w[bench all_reduce -b 1M -e 1M --processes 2], chdir: home
      folder = File.join(home, "gems", File.basename(path, ".gem"))
      libraries(version).each { check_glibc(File.join(folder, _1)) }
      yield folder
    end
  end

  def check_glibc(extension)
    needed = File.binread(extension).scan(/\0GLIBC_([\d.]+)(?=\0)/).flatten.map { Gem::Version.new(_1) }.max
    abort "#{extension} needs glibc #{needed}, which is later than #{GLIBC}" if needed > Gem::Version.new(GLIBC)
  end

  # RSpec is plain Ruby, so this Ruby's copy serves. Specs that need FFI or NArray are skipped there.
  def run_specs(version, folder)
    cp_r %w[spec .rspec].map { File.join(ROOT, _1) }, folder
    gems = %w[rspec-core rspec-expectations rspec-mocks rspec-support diff-lcs]
    paths = gems.flat_map { |name| Gem::Specification.find_by_name(name).full_require_paths }
    sh BARE, ruby_for(version), "-I", paths.join(":"), "-rrspec/autorun", "-e", "", "--", "spec",
       "--tag", "~release", "--tag", "~stand_in", "--tag", "~gpus", chdir: folder
  end
end

desc "Build the source gem in pkg/, and after `native` the precompiled one"
task :gem do
  mkdir_p "pkg"
  Gem::Package.build(Precompiled.source, false, false, "pkg/#{Precompiled.source.file_name}")
end

desc "Have `gem` build the precompiled gem too"
task(:native) { Rake::Task[:gem].enhance(["native:build"]) }

namespace :native do
  task(:build) { Precompiled.build }
  task(:prepare) { %w[native gem].each { |name| Rake::Task[name].invoke } if ENV["CI"] || Precompiled.possible? }

  desc "Build the precompiled gem, try it in every Ruby, and run the host specs on it in the oldest and the newest"
  task check: :prepare do
    next warn("Skipped: #{Precompiled::MISSING}") unless ENV["CI"] || Precompiled.possible?

    ends = Precompiled::RUBIES.minmax
    (Precompiled::RUBIES - ends).each { |version| Precompiled.try(version) { nil } }
    # Each keeps one core busy.
    runs = ends.map { |version| Thread.new { Precompiled.try(version) { Precompiled.run_specs(version, _1) } } }
    runs.each(&:join)
  end
end
