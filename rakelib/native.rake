# frozen_string_literal: true

require_relative "native/package"
require_relative "native/platforms"

desc "Build the source gem in pkg/, and after `native` the precompiled ones"
task :gem do
  mkdir_p "pkg"
  Gem::Package.build(Precompiled.source, false, false, "pkg/#{Precompiled.source.file_name}")
end

desc "Have `gem` build the precompiled gems too, for x86-64 and for Arm"
task(:native) { Rake::Task[:gem].enhance(%w[native:build arm:build]) }

namespace :native do
  task(:build) { Precompiled::Package.new(Precompiled::X86).build }
  task(:prepare) { %w[native:build gem].each { Rake::Task[_1].invoke } if ENV["CI"] || Precompiled.possible? }

  desc "Build the gem for x86-64, try it in every Ruby, and run the host specs on it in the oldest and the newest"
  task check: :prepare do
    next warn("Skipped: #{Precompiled::MISSING}") unless ENV["CI"] || Precompiled.possible?

    package = Precompiled::Package.new(Precompiled::X86)
    ends = Precompiled::RUBIES.minmax
    (Precompiled::RUBIES - ends).each { |version| package.try(version) }
    # Each keeps one core busy.
    ends.map { |version| Thread.new { package.try(version, specs: ["spec"]) } }.each(&:join)
  end
end
