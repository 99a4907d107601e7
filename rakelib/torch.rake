# frozen_string_literal: true

namespace :torch do
  desc "Build the second gem's extension into torch/lib. It needs Rice, and TORCH_DIR if LibTorch is not in /usr/local"
  task :compile do
    root = File.expand_path("..", __dir__)
    folder = mkdir_p(File.join(root, "tmp/torch"), verbose: false).first
    options = ENV.fetch("TORCH_DIR", nil)&.then { |path| "--with-torch-dir=#{path}" }
    sh RbConfig.ruby, File.join(root, "torch/ext/ignis_collective_torch/extconf.rb"), *options, chdir: folder
    sh "make", "--silent", chdir: folder
    cp File.join(folder, "ignis_collective_torch.so"), File.join(root, "torch/lib")
  end
end
