# frozen_string_literal: true

# The versions of UCX that are tested besides the system's.
module OtherUcx
  # 1.16 is the first with UCX's present protocols.
  PACKAGES = { "ucx-1.16" => "ucx=1.16", "ucx" => "ucx" }.freeze

  # Fetches each, and yields the folder that it is installed in.
  def self.each_prefix
    return warn("Skipped: other versions of UCX come through micromamba") unless ENV["CI"] || Precompiled.possible?

    PACKAGES.each { |name, package| yield File.dirname(Precompiled.conda(name, "ucx_info", package), 2) }
  end
end

namespace :ucx do
  desc "Check the binding against conda-forge's UCX 1.16 and its newest, and run the specs across hosts on them"
  task check: :compile do
    OtherUcx.each_prefix do |prefix|
      env = { "CPATH" => "#{prefix}/include", "IGNIS_UCX" => "#{prefix}/lib/libucp.so.0" }
      sh env, "cargo test --package ignis-core --locked -- ucx:: network::"
      sh env, RbConfig.ruby, "-S", "rspec", "--tag", "hosts"
    end
  end
end
