# frozen_string_literal: true

require "fiddle"
require "timeout"
require "tmpdir"
require_relative "../lib/ignis-collective"

C = Ignis::Collective
ROOT = File.expand_path("..", __dir__)
Warning[:experimental] = false # IO::Buffer
# Without it, a job between hosts would make a token file in the real home folder.
ENV["IGNIS_TOKEN"] = Random.urandom(16).unpack1("H*")
require_relative "support/libraries"
needing_ffi = Libraries.load(:ffi) ? [] : Dir[File.join(__dir__, "support/{cuda,exporter}.rb")]
(Dir[File.join(__dir__, "{support,shared}/*.rb")] - needing_ffi).each { |file| require file }

RSpec.configure do |config|
  config.disable_monkey_patching!
  config.order = :random
  config.seed = 2718 unless ARGV.any?(/\A--seed/)
  config.include Helpers

  config.before(:example, :gpus) do |example|
    needed = [example.metadata[:gpus], example.metadata[:mode]&.gpus].compact.max
    skip "needs #{needed == 1 ? "a GPU" : "#{needed} GPUs"}" if C.gpu_count < needed
    example.metadata[:mode]&.missing&.then { skip _1 }
    skip "needs ffi" unless Libraries.load(:ffi)
  end

  config.before(:example, :real_gpu) { skip "needs a real GPU" if StandIn.active? }

  config.before(:example, :nvidia) { skip "needs NVIDIA's driver" if ENV.key?("SPEC_HIP") }

  config.before(:example, :kills) { skip "a kill would spoil the MPS server for all later clients" if Crew::UNDER_MPS }

  config.before(:example, :needs) do |example|
    Array(example.metadata[:needs]).each { |name| skip "needs #{Libraries::PATHS.fetch(name)}" unless Libraries.load(name) }
  end

  config.before { |example| @mode = example.metadata.fetch(:mode, Helpers::MODES.first) }
  config.after do |example|
    close_communicators
    Helpers.dismiss if example.exception
  end
  config.after(:suite) { Helpers.dismiss }
end
