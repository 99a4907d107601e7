# frozen_string_literal: true

module Ignis
  module Collective
    module CLI
      # The libnccl.so.2 that comes with the gem.
      module NcclLibrary
        FILE = "ignis/collective/libnccl.so.2"

        class << self
          # RubyGems may install what it has built apart from lib/.
          def path
            paths = [File.expand_path("../../..", __dir__), *$LOAD_PATH].map { |folder| File.expand_path(FILE, folder) }
            paths.find { |path| File.file?(path) } or raise Error, "#{FILE} is missing. Install the gem again"
          end

          # With these, a program loads it in place of NVIDIA's. PyTorch has the path of its own copy built in, so
          # LD_LIBRARY_PATH would not do.
          def variables
            found = path
            raise Error, "LD_PRELOAD cannot take #{found}, since it has a space or a colon" if found.match?(/[ :]/)

            { "LD_PRELOAD" => [found, *LauncherEnv.text("LD_PRELOAD")].join(":") }
          end
        end
      end
    end
  end
end
