# frozen_string_literal: true

require "tmpdir"
require_relative "precompiled"

module Precompiled
  # Unpacks packages of any suite and architecture of Debian. Its apt has sources, lists and a record of installed
  # packages of its own, so the system's are left alone.
  module Debian
    extend Rake::FileUtilsExt

    MIRROR = ENV.fetch("DEBIAN_MIRROR", "http://deb.debian.org/debian")
    KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
    MISSING = "Debian's packages need apt-get and debian-archive-keyring"

    module_function

    def possible? = File.exist?(KEYRING) && system("apt-get", "--version", out: File::NULL)

    # Fills +folder+, unless it exists. With +alone+, the packages come without what they depend on. The block may first
    # change them.
    def unpack(folder, suite, architecture, packages, alone: false)
      return if File.directory?(folder)

      Dir.mktmpdir("debian", mkdir_p(File.dirname(folder)).first) do |work|
        root = File.join(work, "root")
        command = alone ? %w[download] : %w[install --download-only --no-install-recommends]
        sh(*apt(work, suite, architecture), *command, *packages, chdir: "#{work}/archives")
        Dir["#{work}/archives/*.deb"].each { sh "dpkg-deb", "--extract", _1, root, verbose: false }
        yield root if block_given?
        mv root, folder
      end
    end

    # The command, once it has fetched the suite's lists.
    def apt(work, suite, architecture)
      mkdir_p %W[#{work}/lists/partial #{work}/archives/partial]
      File.write("#{work}/sources.list", "deb [signed-by=#{KEYRING} target=Packages] #{MIRROR} #{suite} main\n")
      options = { "Dir::Etc::SourceList" => "#{work}/sources.list", "Dir::Etc::SourceParts" => File::NULL,
                  "Dir::State" => work, "Dir::State::Status" => File::NULL, "Dir::Cache" => work,
                  "APT::Architecture" => architecture, "APT::Architectures" => architecture,
                  "APT::Sandbox::User" => "root", "Acquire::Retries" => 3 }
      ["apt-get", "-qq", *options.map { |name, value| "-o#{name}=#{value}" }].tap { |command| sh(*command, "update") }
    end
  end
end
