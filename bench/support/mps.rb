# frozen_string_literal: true

require "tmpdir"

# A private MPS server, under which the kernels of several processes run side by side on one GPU.
module Mps
  # The processes that the block starts are its clients, and that many can share the GPU equally.
  # The block is given the path of the server's log.
  def self.serving(ranks = 1)
    Dir.mktmpdir do |folder|
      variables = { "CUDA_MPS_PIPE_DIRECTORY" => folder, "CUDA_MPS_LOG_DIRECTORY" => folder,
                    "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE" => (100 / ranks).to_s }
      ENV.update(variables)
      system("nvidia-cuda-mps-control", "-d", exception: true)
      yield File.join(folder, "server.log")
    ensure
      IO.popen("nvidia-cuda-mps-control", "w") { _1.puts "quit" }
      variables.each_key { ENV.delete(_1) }
    end
  end
end
