# frozen_string_literal: true

require "tmpdir"

namespace :spec do
  desc "Run the GPU specs between processes under a private MPS server, so that their kernels run side by side"
  task :mps do
    Rake::Task[:compile].invoke if system("cargo", "--version", out: File::NULL)
    Dir.mktmpdir do |folder|
      env = { "CUDA_MPS_PIPE_DIRECTORY" => folder, "CUDA_MPS_LOG_DIRECTORY" => folder }
      sh env, "nvidia-cuda-mps-control", "-d"
      begin
        files = Dir["spec/**/*_spec.rb"].select { File.read(_1).match?(/crew|--processes|"run"/) }
        sh env, RbConfig.ruby, "-S", "rspec", *files, "--tag", "gpus"
        # Clients that cannot reach a server take turns instead, and say nothing of it.
        abort "No process has used the MPS server." unless File.read("#{folder}/server.log").match?(/client/i)
      ensure
        IO.popen(env, "nvidia-cuda-mps-control", "w") { _1.puts "quit" }
      end
    end
  end
end
