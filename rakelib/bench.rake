# frozen_string_literal: true

desc "Measure every speed target: PARTS (all), with the other variables of docs/performance.md"
task :bench do
  Rake::Task["compile:release"].invoke if system("cargo", "--version", out: File::NULL)
  ruby "bench/all.rb", *ENV.fetch("PARTS", "").split(/[ ,]+/)
end
