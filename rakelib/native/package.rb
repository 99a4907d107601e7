# frozen_string_literal: true

require "rubygems/package"
require "tmpdir"
require_relative "elf"
require_relative "precompiled"

module Precompiled
  # The precompiled gem for one platform: building it, installing it, and running specs on it.
  class Package
    include Rake::FileUtilsExt

    LIBNCCL = "lib/ignis/collective/libnccl.so.2"
    RSPEC_GEMS = %w[rspec-core rspec-expectations rspec-mocks rspec-support diff-lcs].freeze
    HOST_SPECS = %w[--tag ~release --tag ~stand_in --tag ~gpus].freeze

    attr_reader :path

    # +rubies+ must have no gap. With +dev+ it is built as by `rake compile`, and is kept out of pkg/.
    def initialize(target, rubies: RUBIES, dev: false)
      @target = target
      @rubies = rubies
      @dev = dev
      @work = File.join(WORK, target.platform)
      @path = File.join(dev ? @work : File.join(ROOT, "pkg"), specification.file_name)
    end

    # In a copy of the files: in lib/, these extensions would hide the one that `rake compile` builds.
    def build
      abort "Cannot build: #{MISSING}." unless Precompiled.possible?
      spec = specification
      Dir.mktmpdir do |stage|
        sh "cp", "--parents", *spec.files, stage, chdir: ROOT, verbose: false
        @rubies.each do |version|
          built = compile(version)
          libraries(version).each { |file| install_into(File.join(stage, file), built) }
          spec.files |= libraries(version)
        end
        mkdir_p File.dirname(path)
        Dir.chdir(stage) { Gem::Package.build(spec, false, false, path) }
      end
    end

    # Installs and runs it with nothing but Ruby on the PATH. Given RSpec's arguments, it then runs those host specs.
    def try(version, specs: nil)
      Dir.mktmpdir do |home|
        ruby = @target.ruby(version)
        env = BARE.merge("GEM_HOME" => home, "PATH" => File.join(home, "bin"))
        sh env, ruby, File.join(File.dirname(ruby), "gem"), "install", "--local", "--no-document",
           "--install-dir", home, "--bindir", env["PATH"], path
        sh env, ruby, "#{home}/bin/ignis-collective", *%w[bench all_reduce -b 1M -e 1M --processes 2], chdir: home
        folder = File.join(home, "gems", File.basename(path, ".gem"))
        sh env, ruby, "-rfiddle", "-e", "Fiddle.dlopen('#{LIBNCCL}')['ncclAllReduce']", chdir: folder
        run_specs(ruby, folder, specs) if specs
      end
    end

    private

    def specification
      Precompiled.source.tap do |spec|
        spec.platform = @target.platform
        spec.extensions = []
        spec.files = spec.files.grep_v(%r{\A(ext/|kernels/|Cargo\.)})
        spec.required_ruby_version = [">= #{@rubies.first}", "< #{@rubies.last.succ}.dev"]
      end
    end

    def libraries(version) = ["lib/ignis/collective/#{version}/ignis_collective.so", LIBNCCL]

    # All share one target folder, so only the binding is compiled again for each. Returns the folder of the results.
    def compile(version)
      env = BARE.merge(@target.build_variables, "CARGO_TARGET_DIR" => File.join(@work, "target"),
                                                "CARGO_PROFILE_RELEASE_STRIP" => "symbols", "CARGO_INCREMENTAL" => "0")
      folder = mkdir_p(File.join(@work, "build")).first
      extconf = File.join(ROOT, "ext/ignis_collective/extconf.rb")
      sh env, Precompiled.ruby_for(version), extconf, *("--dev" if @dev), chdir: folder
      sh env, "make", chdir: folder
      folder
    end

    def install_into(path, built)
      library = File.join(built, File.basename(path))
      # The linker has conda-forge's own folder searched first, which on a user's machine could belong to anyone.
      sh Precompiled.conda("patchelf", "patchelf", "patchelf"), "--remove-rpath", library
      check(library)
      install library, mkdir_p(File.dirname(path)).first, mode: 0o755
    end

    def check(library)
      elf = Elf.new(library)
      abort "#{library} is not for #{@target.platform}" unless elf.machine == @target.elf_machine
      abort "#{library} needs glibc #{elf.glibc}, which is later than #{GLIBC}" if elf.glibc > Gem::Version.new(GLIBC)
      abort "#{library} cannot load with pages of #{@target.largest_page}" if elf.largest_page < @target.largest_page
    end

    # RSpec is plain Ruby, so this Ruby's copy serves. Specs are skipped if they need a gem that is missing.
    def run_specs(ruby, folder, arguments)
      cp_r %w[spec .rspec].map { File.join(ROOT, _1) }, folder
      paths = RSPEC_GEMS.flat_map { |name| Gem::Specification.find_by_name(name).full_require_paths }
      sh BARE, ruby, "-I", paths.join(":"), "-rrspec/autorun", "-e", "", "--", *arguments, *HOST_SPECS, chdir: folder
    end
  end
end
