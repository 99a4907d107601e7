# frozen_string_literal: true

module Ignis
  module Collective
    module CLI
      module Run
        # The launcher reads two pipes a rank, so the usual soft limit of 1,024 open files is too low for a large job.
        class DescriptorLimit
          # For the launcher's own files and sockets.
          SPARE = 32

          # The soft and the hard limit that the launcher was started with, and that its ranks get.
          attr_reader :original

          def initialize(ranks)
            @original = Process.getrlimit(:NOFILE)
            most = original.last
            needed = (2 * ranks) + SPARE
            if most < needed
              raise ArgumentError, "#{ranks} ranks need #{needed} open files, but `ulimit -Hn` is #{most}"
            end

            Process.setrlimit(:NOFILE, most)
          end

          def close = Process.setrlimit(:NOFILE, *original)
        end
      end
    end
  end
end
