# frozen_string_literal: true

namespace :ucx do
  desc "Check the binding against the header of conda-forge's newest UCX, and run the specs across hosts on it"
  task check: :compile do
    next warn("Skipped: the newest UCX comes through micromamba") unless ENV["CI"] || Precompiled.possible?

    prefix = File.dirname(Precompiled.conda("ucx", "ucx_info", "ucx"), 2)
    sh({ "CPATH" => "#{prefix}/include" }, "cargo test --package ignis-core --locked ucx::")
    sh({ "IGNIS_UCX" => "#{prefix}/lib/libucp.so.0" }, RbConfig.ruby, "-S", "rspec", "--tag", "hosts")
  end
end
