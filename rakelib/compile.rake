# frozen_string_literal: true

# Builds the extension and libnccl.so.2 into lib/. Cargo decides what is out of date.
module Extension
  extend Rake::FileUtilsExt

  ROOT = File.expand_path("..", __dir__)
  INSTALLED = File.join(ROOT, "lib/ignis/collective")

  def self.build(*options)
    folder = mkdir_p(File.join(ROOT, "tmp/extension"), verbose: false).first
    sh RbConfig.ruby, File.join(ROOT, "ext/ignis_collective/extconf.rb"), *options, chdir: folder, verbose: false
    sh "make", "--silent", chdir: folder, verbose: false
    # A rename leaves the old file to the processes that have it loaded.
    mv %w[ignis_collective.so libnccl.so.2].map { File.join(folder, _1) }, INSTALLED, verbose: false
  end
end

desc "Build the extension for development: quickly, and with overflow checks"
task(:compile) { Extension.build("--dev") }

namespace :compile do
  desc "Build the extension as `gem install` does, for measuring speed"
  task(:release) { Extension.build }
end
