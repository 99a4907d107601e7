# frozen_string_literal: true

require_relative "../bench/support/mps"

namespace :spec do
  desc "Run the GPU specs between processes under a private MPS server, so that their kernels run side by side"
  task :mps do
    Rake::Task[:compile].invoke if system("cargo", "--version", out: File::NULL)
    Mps.serving do |log|
      files = Dir["spec/**/*_spec.rb"].select { File.read(_1).match?(/crew|--processes|"run"|NcclProgram/) }
      sh RbConfig.ruby, "-S", "rspec", *files, "--tag", "gpus"
      # Clients that cannot reach a server take turns instead, and say nothing of it.
      abort "No process has used the MPS server." unless File.read(log).match?(/client/i)
    end
  end
end
