# frozen_string_literal: true

require "etc"
require "fileutils"
require "open3"

# Builds the stand-in for the GPU drivers in spec/stand_in, and reads its log.
module StandIn
  SOURCE = File.expand_path("../stand_in", __dir__)
  TARGET = File.expand_path("../../tmp/stand_in", __dir__)
  LIBRARIES = %w[libcuda.so libcuda.so.1 libnvidia-ml.so.1].freeze
  AMD_LIBRARIES = %w[libamdhip64.so.6 libamd_smi.so.25].freeze
  AMD_MACHINES = %w[mi300x mi210 radeons].freeze
  # The kernels that the specs run under ThreadSanitizer.
  SANITIZED = %w[spill_Bytes direct_Bytes aligned_Bytes aligned_Int32 direct_Int32 plan_Int32 packets_Int32
                 eager_Bytes eager_Int32 slots_Bytes slots_Int32 message_Bytes served_Bytes].freeze
  BUILD_LOCK = Mutex.new

  class << self
    def can_build? = %w[cargo g++ make].all? { system(_1, "--version", out: File::NULL) }

    # Whether this process's driver is the stand-in.
    def active? = ENV.key?("STAND_IN_PEERS")

    # The environment of a process whose driver is the stand-in. docs/testing.md lists the machines.
    def env(machine, log:)
      BUILD_LOCK.synchronize do
        is_amd = AMD_MACHINES.include?(machine.to_s)
        path = [is_amd ? amd_driver : driver, *ENV.fetch("LD_LIBRARY_PATH", nil)].join(":")
        { "LD_LIBRARY_PATH" => path, "STAND_IN_PEERS" => machine.to_s, "STAND_IN_LOG" => log, "STAND_IN_KERNELS" => kernels,
          "CUDA_VISIBLE_DEVICES" => nil, "NVIDIA_VISIBLE_DEVICES" => nil, "SPEC_HIP" => (AMD_LIBRARIES.first if is_amd) }
      end
    end

    # What such a process needs besides, to run the kernels under ThreadSanitizer.
    def sanitizer_env
      @sanitizer_env ||= {
        "STAND_IN_KERNELS" => make("sanitized", "EXTRA=-fsanitize=thread -g1", "MODULES=#{SANITIZED.map { "#{_1}_70" }.join(" ")}"),
        # It would need the kernels of float32.
        "IGNIS_SELF_TEST" => "off",
        "LD_PRELOAD" => run("g++", "-print-file-name=libtsan.so").chomp,
        "TSAN_OPTIONS" => "halt_on_error=1 ignore_noninstrumented_modules=1 report_thread_leaks=0 report_signal_unsafe=0"
      }
    end

    # The path of a UCX that takes the stand-in's GPU memory.
    def adapter = File.join(ENV.fetch("STAND_IN_KERNELS"), "libucp.so.0")

    # In such a process, the lines that the block adds to the log.
    def logged
      log = ENV.fetch("STAND_IN_LOG")
      start = File.size?(log) || 0
      yield
      File.exist?(log) ? File.binread(log, nil, start).lines(chomp: true) : []
    end

    def violations(log) = File.exist?(log) ? File.foreach(log, chomp: true).grep(/\Aviolation/) : []

    private

    def driver
      @driver ||= File.join(TARGET, "debug").tap do |folder|
        run("cargo", "build", "--locked", "--manifest-path", File.join(SOURCE, "Cargo.toml"), "--target-dir", TARGET)
        LIBRARIES.map { File.join(folder, _1) }.each { File.symlink("libstand_in.so", _1) unless File.symlink?(_1) }
      end
    end

    # A folder of its own, so that a call of NVIDIA's driver fails.
    def amd_driver
      @amd_driver ||= File.join(TARGET, "amd").tap do |folder|
        FileUtils.mkdir_p(folder)
        library = File.join(driver, "libstand_in.so")
        AMD_LIBRARIES.map { File.join(folder, _1) }.each { FileUtils.ln_sf(library, _1) unless File.identical?(library, _1) }
      end
    end

    def kernels = @kernels ||= make("kernels")

    def make(name, *variables)
      File.join(TARGET, name).tap { run("make", "-j#{Etc.nprocessors}", "-C", File.join(SOURCE, "kernels"), "OUT=#{_1}", *variables) }
    end

    def run(*command)
      output, status = Open3.capture2e(*command)
      status.success? ? output : raise("the stand-in does not build: #{output}")
    end
  end
end
