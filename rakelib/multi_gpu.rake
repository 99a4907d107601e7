# frozen_string_literal: true

namespace :spec do
  desc "Run the specs that need two or more GPUs, and write a report to tmp/multi_gpu.txt"
  task multi_gpu: :compile do
    require "open3"
    output = ->(*arguments) { Open3.capture2e(RbConfig.ruby, "-Ilib", *arguments).first }
    info = output.call("exe/ignis-collective", "info")
    puts info
    gpus = output.call("-rignis-collective", "-e", "print Ignis::Collective.gpu_count").to_i
    abort "\nNothing was run: these specs need two or more GPUs, and this machine shows #{gpus}." if gpus < 2

    mkdir_p "tmp", verbose: false
    results, report = %w[tmp/multi_gpu_results.txt tmp/multi_gpu.txt].each { rm_f _1, verbose: false }
    formats = ["--format", "progress", "--format", "documentation", "--out", results]
    system(RbConfig.ruby, "-S", "rspec", "--tag", "gpus:2", *formats)
    status = Process.last_status
    text = File.exist?(results) ? File.read(results) : ""
    File.write(report, "#{info}\n#{text}\nrspec: #{status}\n")
    puts "Please send #{report} to the maintainers, whatever the result. It describes the machine and each spec."
    abort "Some specs failed on #{gpus} GPUs." unless status.success?
    abort "No spec ran on the GPUs. The report says why." if text.match?(/^(\d+) examples, 0 failures, \1 pending/)
  end
end
