# frozen_string_literal: true

require "fileutils"
require "open3"

# Builds the stand-in for the CUDA driver in spec/stand_in, and reads its log.
module StandIn
  TARGET = File.expand_path("../../tmp/stand_in", __dir__)
  MANIFEST = File.expand_path("../stand_in/Cargo.toml", __dir__)

  class << self
    def can_build? = system("cargo --version", %i[out err] => File::NULL)

    # The environment of a process whose driver is the stand-in. +peers+ is all, none or islands.
    def env(peers, log:)
      path = [folder, *ENV.fetch("LD_LIBRARY_PATH", nil)].join(":")
      { "LD_LIBRARY_PATH" => path, "STAND_IN_PEERS" => peers.to_s, "STAND_IN_LOG" => log }
    end

    # In such a process, the lines that the block adds to the log.
    def logged
      log = ENV.fetch("STAND_IN_LOG")
      start = File.size?(log) || 0
      yield
      File.exist?(log) ? File.binread(log, nil, start).lines(chomp: true) : []
    end

    private

    def folder
      @folder ||= begin
        output, status = Open3.capture2e("cargo", "build", "--offline", "--locked", "--manifest-path", MANIFEST, "--target-dir", TARGET)
        raise "the stand-in does not build: #{output}" unless status.success?

        File.join(TARGET, "debug").tap { |built| %w[libcuda.so libcuda.so.1].each { FileUtils.ln_sf("libstand_in.so", File.join(built, _1)) } }
      end
    end
  end
end
