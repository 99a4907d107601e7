# frozen_string_literal: true

desc "Measure every speed target: PARTS (all), PEERS, NCCL, GRADIENTS and ROWS, as docs/performance.md describes them"
task :bench do
  Rake::Task["compile:release"].invoke if system("cargo", "--version", out: File::NULL)
  ruby "bench/all.rb", *ENV.fetch("PARTS", "").split(/[ ,]+/)
end
