# frozen_string_literal: true

require "open3"
require "tmpdir"
require_relative "../../lib/ignis/collective/cli/nccl_library"

# The C program in spec/nccl, which drives libnccl.so.2.
module NcclProgram
  class << self
    def library = C::CLI::NcclLibrary.path

    # Under QEMU, cc is for another processor than the library.
    def can_build? = !Qemu.active? && system("cc", "--version", out: File::NULL)

    # Its output, its errors and its status.
    def run(scenario, ranks:, gpus:, per_host: nil, env: {})
      env = { "NCCL_SOCKET_IFNAME" => "lo", "IGNIS_TIMEOUT" => "90", **env }
      Open3.capture3(env, path, *[scenario, ranks, gpus, per_host || ranks].map(&:to_s))
    end

    private

    def path
      @path ||= File.join(folder, "scenarios").tap do |path|
        sources = Dir[File.join(ROOT, "spec/nccl/*.c")]
        output, status = Open3.capture2e(*%w[cc -O1 -Wall -Wextra -Werror -ffp-contract=off -rdynamic -o], path, *sources, library,
                                         "-Wl,-rpath,#{File.dirname(library)}", *%w[-ldl -lm -pthread])
        raise "spec/nccl does not build: #{output}" unless status.success?
      end
    end

    def folder
      owner = Process.pid
      Dir.mktmpdir.tap { |made| at_exit { FileUtils.rm_rf(made) if Process.pid == owner } }
    end
  end
end
