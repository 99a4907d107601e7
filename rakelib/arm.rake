# frozen_string_literal: true

require_relative "native/package"
require_relative "native/platforms"

namespace :arm do
  rubies = Precompiled::EmulatedRuby::SUITES.keys
  # Ruby's objects, every collective and dtype, processes on one node, and UCX between nodes.
  quick_specs = %w[buffer adapters/interface collectives spawn hosts/ucx].map { "spec/#{_1}_spec.rb" }

  task(:build) { Precompiled::Package.new(Precompiled::Arm).build }

  desc "Build a gem for Arm and one Ruby as `rake compile` would, and run a part of the host specs on it under QEMU"
  task :check do
    next warn("Skipped: #{Precompiled::MISSING}") unless ENV["CI"] || Precompiled.possible?
    next warn("Skipped: #{Precompiled::Debian::MISSING}") unless ENV["CI"] || Precompiled::Debian.possible?

    package = Precompiled::Package.new(Precompiled::Arm, rubies: rubies.take(1), dev: true)
    package.build
    package.try(rubies.first, specs: quick_specs)
  end

  desc "Build the gem for Arm, and run the host specs on it under QEMU in Ruby #{rubies.join(" and ")}"
  task specs: :build do
    package = Precompiled::Package.new(Precompiled::Arm)
    rubies.each { |version| package.try(version, specs: ENV.fetch("SPEC", "spec").split) }
  end
end
