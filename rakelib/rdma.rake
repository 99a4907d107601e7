# frozen_string_literal: true

# Runs specs in the emulated guest that has Soft-RoCE, on the extension that is already built.
module SoftRoceGuest
  extend Rake::FileUtilsExt

  RUNNER = File.expand_path("../bin/with-soft-roce", __dir__)
  CANNOT_RUN = 125
  # Those of the specs between hosts that set no limit on time, and are quick enough on an emulated processor.
  QUICK = %w[spec/hosts/descriptors_spec.rb spec/processes/point_to_point_spec.rb spec/processes/split_spec.rb
             spec/processes/collectives_spec.rb spec/hosts/encryption_spec.rb].freeze

  def self.rspec(*arguments, seconds:, env: {})
    abort "The extension has not been built. Run `rake compile` first." unless File.exist?(Extension::INSTALLED)

    command = [RUNNER, RbConfig.ruby, "-S", "rspec", "--format", "documentation", "--tag", "~gpus", *arguments]
    sh({ "GUEST_SECONDS" => seconds.to_s, **env }, *command) do |passed, status|
      next if passed
      next warn("Skipped the specs over RDMA") if status.exitstatus == CANNOT_RUN && !ENV["CI"]

      abort "The specs over RDMA have failed, or could not run"
    end
  end
end

namespace :rdma do
  desc "Run the RDMA specs, and the quicker specs between hosts, over Soft-RoCE in a guest"
  task :check do
    SoftRoceGuest.rspec("--tag", "rdma", "--tag", "hosts", "spec/rdma", *SoftRoceGuest::QUICK, seconds: 1800)
  end

  desc "Run the specs between hosts, but for the slow ones, over Soft-RoCE in a guest"
  task :hosts do
    SoftRoceGuest.rspec("--tag", "hosts", "--tag", "~slow", seconds: 7200)
  end

  desc "Run the RDMA specs on conda-forge's UCX 1.16 and its newest"
  task :ucx do
    OtherUcx.prefixes.each do |prefix|
      SoftRoceGuest.rspec("spec/rdma", seconds: 1800, env: { "IGNIS_UCX" => "#{prefix}/lib/libucp.so.0" })
    end
  end
end
