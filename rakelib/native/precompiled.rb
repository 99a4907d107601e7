# frozen_string_literal: true

# The precompiled gems. Their Rubies and their linkers come from conda-forge.
module Precompiled
  extend Rake::FileUtilsExt

  RUBIES = %w[3.1 3.2 3.3 3.4 4.0].freeze
  # Linked against this glibc, the extension loads with any later one.
  GLIBC = "2.17"
  ROOT = File.expand_path("../..", __dir__)
  WORK = File.join(ROOT, "tmp/native")
  CACHE = File.join(ENV.fetch("XDG_CACHE_HOME", File.join(Dir.home, ".cache")), "ignis-collective")
  # Another Ruby must see nothing of this one's.
  BARE = ENV.keys.grep(/\A(BUNDLE|GEM_|RUBYOPT|RUBYLIB)/).to_h { |name| [name, nil] }.freeze
  MISSING = "the precompiled gems need x86_64-linux and micromamba, which fetches their Rubies"

  module_function

  def possible? = RUBY_PLATFORM.start_with?("x86_64-linux") && system("micromamba", "--version", out: File::NULL)
  def source = Gem::Specification.load(File.join(ROOT, "ignis-collective.gemspec")).dup

  def conda(name, program, *packages)
    File.join(CACHE, name, "bin", program).tap do |path|
      next if File.executable?(path)

      sh "micromamba", "create", "-y", "-q", "-p", File.join(CACHE, name), "-c", "conda-forge", *packages
    end
  end

  def ruby_for(version) = conda("ruby-#{version}", "ruby", "ruby=#{version}")
end
