# frozen_string_literal: true

require "ffi"
require "fiddle"
require "narray"
require "timeout"
require "tmpdir"
require_relative "../lib/ignis-collective"

C = Ignis::Collective
ROOT = File.expand_path("..", __dir__)
Warning[:experimental] = false # IO::Buffer
Dir[File.join(__dir__, "{support,shared}/*.rb")].each { |file| require file }

RSpec.configure do |config|
  config.disable_monkey_patching!
  config.order = :random
  config.seed = 2718 unless ARGV.any?(/\A--seed/)
  config.include Helpers

  config.before(:example, :gpus) do |example|
    needed = [example.metadata[:gpus], example.metadata[:mode]&.gpus].compact.max
    skip "needs #{needed == 1 ? "a GPU" : "#{needed} GPUs"}" if C.gpu_count < needed
  end

  config.before { |example| @mode = example.metadata.fetch(:mode, Helpers::MODES.first) }
  config.after do |example|
    close_communicators
    Helpers.dismiss if example.exception
  end
  config.after(:suite) { Helpers.dismiss }
end
