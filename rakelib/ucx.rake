# frozen_string_literal: true

# The versions of UCX that are tested besides the system's.
module OtherUcx
  # 1.16 is the first with UCX's present protocols.
  PACKAGES = { "ucx-1.16" => "ucx=1.16", "ucx" => "ucx" }.freeze

  # Fetches each, and returns the folders that they are installed in.
  def self.prefixes
    unless ENV["CI"] || Precompiled.possible?
      warn "Skipped: other versions of UCX come through micromamba"
      return []
    end

    PACKAGES.map { |name, package| File.dirname(Precompiled.conda(name, "ucx_info", package), 2) }
  end
end

namespace :ucx do
  desc "Check the binding against conda-forge's UCX 1.16 and its newest, and run the specs across hosts on them"
  task check: :compile do
    envs = OtherUcx.prefixes.map { { "CPATH" => "#{_1}/include", "IGNIS_UCX" => "#{_1}/lib/libucp.so.0" } }
    envs.each { |env| sh env, "cargo test --workspace --exclude ignis_collective --locked -- ucx:: network::" }
    # Each keeps one core busy.
    envs.map { |env| Thread.new { sh env, RbConfig.ruby, "-S", "rspec", "--tag", "hosts" } }.each(&:join)
  end
end
