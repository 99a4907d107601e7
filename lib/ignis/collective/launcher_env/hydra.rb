# frozen_string_literal: true

require_relative "../process_table"

module Ignis
  module Collective
    module LauncherEnv
      # Hydra is the +mpiexec+ of MPICH and Intel MPI. On each host, one proxy process starts all ranks of a launch.
      module Hydra
        class << self
          # MPICH's proxies all name the address of their +mpiexec+. Any proxy identifies a launch on one host.
          def launch_id(is_spread:)
            proxy = ProcessTable.parent_chain.find { |pid| ProcessTable.command(pid).first&.end_with?("pmi_proxy") }
            return unless proxy

            mpiexec = ProcessTable.command(proxy).drop_while { |word| word != "--control-port" }[1]
            mpiexec || ("proxy #{proxy}" unless is_spread)
          end

          # What the ranks of one host have in common if their proxy goes by another name.
          def parent = ("parent #{Process.ppid}" if LauncherEnv.text("MPI_LOCALNRANKS"))
        end
      end
    end
  end
end
