# frozen_string_literal: true

namespace :spec do
  desc "Run `ignis-collective check` and the specs that need two or more GPUs, and write a report to tmp/multi_gpu.txt"
  task multi_gpu: :compile do
    require "open3"
    ask = ->(code) { Open3.capture2(RbConfig.ruby, "-Ilib", "-rignis-collective", "-e", "print #{code}").first }
    gpus = ask.call("Ignis::Collective.gpu_count").to_i
    abort "Nothing was run: these specs need two or more GPUs, and this machine shows #{gpus}." if gpus < 2

    mkdir_p "tmp", verbose: false
    results, report = %w[tmp/multi_gpu_results.txt tmp/multi_gpu.txt].each { rm_f _1, verbose: false }
    has_passed_check = system(RbConfig.ruby, "exe/ignis-collective", "check", "--output", report)
    formats = ["--format", "progress", "--format", "documentation", "--out", results]
    hip = ask.call("Ignis::Collective.const_get(:Native).hip_library")
    system(hip.empty? ? {} : { "SPEC_HIP" => hip }, RbConfig.ruby, "-S", "rspec", "--tag", "gpus:2", *formats)
    status = Process.last_status
    text = File.exist?(results) ? File.read(results) : ""
    require_relative "../lib/ignis/collective/cli/check/redaction"
    File.write(report, "\n#{Ignis::Collective::CLI::Check::Redaction.of(text)}\nrspec: #{status}\n", mode: "a")
    puts "Please send #{report} to the maintainers, whatever the result. It describes the machine and each spec."
    abort "The check has failed on #{gpus} GPUs." unless has_passed_check
    abort "Some specs failed on #{gpus} GPUs." unless status.success?
    abort "No spec ran on the GPUs. The report says why." if text.match?(/^(\d+) examples, 0 failures, \1 pending/)
  end
end
