# frozen_string_literal: true

require "etc"

module Ignis
  module Collective
    module CLI
      class Check
        # The file for the maintainers. It is written anew at each step, so it outlasts a machine that crashes.
        class Report
          # These change which code runs, and hold nothing private.
          SETTINGS = %w[IGNIS_P2P IGNIS_ISOLATE IGNIS_KERNELS IGNIS_MAX_BLOCKS IGNIS_TILE_BYTES IGNIS_GPU_DIRECT
                        IGNIS_ENCRYPT UCX_TLS CUDA_MPS_ACTIVE_THREAD_PERCENTAGE].freeze

          def initialize(path)
            @path = path
            @outcomes = []
            @is_finished = false
            describe("")
          end

          # +text+ is that of the command +info+.
          def describe(text)
            system = Etc.uname.values_at(:sysname, :release, :machine).join(" ")
            @machine = [system, *ENV.slice(*SETTINGS).map { |setting| setting.join("=") }, text].join("\n")
            write
          end

          def add(outcome)
            @outcomes << outcome
            write
          end

          def finish
            @is_finished = true
            write
          end

          def passed? = @outcomes.all?(&:passed?)

          def verdict
            return "The check has not finished." unless @is_finished
            return "All #{@outcomes.sum(&:finished)} cases are right." if passed?

            "The check has FAILED in #{@outcomes.count { !_1.passed? }} of its #{@outcomes.size} parts."
          end

          private

          def write
            body = Redaction.of([@machine, *@outcomes.map { |outcome| section(outcome) }].join("\n\n"))
            File.write(@path, "ignis-collective check, version #{VERSION}: #{verdict}\n\n#{body}\n")
          end

          def section(outcome)
            routes = outcome.facts.fetch(:routes, {}).map { |name, route| "all_reduce by :#{name}: #{route.to_json}" }
            [outcome.headline, *[*outcome.failures, *routes, *outcome.output].map { "       #{_1}" }].join("\n")
          end
        end
      end
    end
  end
end
