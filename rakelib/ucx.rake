# frozen_string_literal: true

namespace :ucx do
  desc "Check the binding against conda-forge's UCX 1.16 and its newest, and run the specs across hosts on them"
  task check: :compile do
    next warn("Skipped: other versions of UCX come through micromamba") unless ENV["CI"] || Precompiled.possible?

    # 1.16 is the first with UCX's present protocols.
    { "ucx-1.16" => "ucx=1.16", "ucx" => "ucx" }.each do |name, package|
      prefix = File.dirname(Precompiled.conda(name, "ucx_info", package), 2)
      sh({ "CPATH" => "#{prefix}/include" }, "cargo test --package ignis-core --locked ucx::")
      sh({ "IGNIS_UCX" => "#{prefix}/lib/libucp.so.0" }, RbConfig.ruby, "-S", "rspec", "--tag", "hosts")
    end
  end
end
