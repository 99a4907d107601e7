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
    MISSING = "QEMU and the Rubies for Arm need apt-get and debian-archive-keyring"

    module_function

    def possible? = File.exist?(KEYRING) && system("apt-get", "--version", out: File::NULL)

    # Fills +folder+ with the packages and all that they depend on, unless it exists. The block may first change them.
    def unpack(folder, suite, architecture, packages)
      return if File.directory?(folder)

      Dir.mktmpdir("debian", mkdir_p(File.dirname(folder)).first) do |work|
        root = File.join(work, "root")
        download(work, suite, architecture, packages).each { sh "dpkg-deb", "--extract", _1, root, verbose: false }
        yield root
        mv root, folder
      end
    end

    def download(work, suite, architecture, packages)
      mkdir_p %W[#{work}/lists/partial #{work}/archives/partial]
      File.write("#{work}/sources.list", "deb [signed-by=#{KEYRING} target=Packages] #{MIRROR} #{suite} main\n")
      options = { "Dir::Etc::SourceList" => "#{work}/sources.list", "Dir::Etc::SourceParts" => File::NULL,
                  "Dir::State" => work, "Dir::State::Status" => File::NULL, "Dir::Cache" => work,
                  "APT::Architecture" => architecture, "APT::Architectures" => architecture,
                  "APT::Sandbox::User" => "root", "Acquire::Retries" => 3 }
      apt = ["apt-get", "-qq", *options.map { |name, value| "-o#{name}=#{value}" }]
      sh(*apt, "update")
      sh(*apt, "install", "--download-only", "--no-install-recommends", *packages)
      Dir["#{work}/archives/*.deb"]
    end
  end
end
