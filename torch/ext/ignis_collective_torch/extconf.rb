# frozen_string_literal: true

require "mkmf-rice"

# It must be the LibTorch that Torch.rb was built with. That is looked for where Torch.rb looks.
headers, libraries = dir_config("torch")
prefix = ["/usr/local", "/home/linuxbrew/.linuxbrew"].find { |folder| Dir.exist?("#{folder}/include/torch") }
headers ||= "#{prefix}/include"
libraries ||= "#{prefix}/lib"
unless File.exist?("#{headers}/torch/csrc/autograd/function.h") && File.exist?("#{libraries}/libtorch_cpu.so")
  abort "LibTorch was not found. Name it as for Torch.rb: gem install ignis-collective-torch -- --with-torch-dir=PATH"
end

# rubocop:disable Style/GlobalVars
$INCFLAGS += " -isystem #{headers} -isystem #{headers}/torch/csrc/api/include"
$CXXFLAGS += " -D_GLIBCXX_USE_CXX11_ABI=1"
$LDFLAGS += " -L#{libraries} -Wl,-rpath,#{libraries}"
$libs += " -lc10 -ltorch_cpu"
# rubocop:enable Style/GlobalVars

create_makefile("ignis_collective_torch")
