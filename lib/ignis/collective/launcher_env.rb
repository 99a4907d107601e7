# frozen_string_literal: true

module Ignis
  module Collective
    # Reads a process's place in a job from the variables that its launcher sets.
    module LauncherEnv
      # The rank, the world size and the local rank under torchrun, Open MPI and Slurm. Launchers nest, so all
      # three come from the first that is present. Only +srun+ sets a step's number of tasks.
      FAMILIES = [
        %w[RANK WORLD_SIZE LOCAL_RANK],
        %w[OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE OMPI_COMM_WORLD_LOCAL_RANK],
        %w[SLURM_PROCID SLURM_STEP_NUM_TASKS SLURM_LOCALID]
      ].freeze

      class << self
        # With no launcher, a world of one.
        def place
          family = FAMILIES.find { |_, size| ENV.key?(size) }
          return { rank: 0, world_size: 1, local_rank: 0 } unless family

          rank, world_size, local_rank = family.map { |name| number(name) }
          { rank: rank || 0, world_size: world_size || 1, local_rank: local_rank || 0 }
        end

        def master
          address, port = ENV.values_at("MASTER_ADDR", "MASTER_PORT")
          "#{address}:#{port}" if address && port
        end

        private

        def number(name)
          text = ENV.fetch(name, nil)
          raise ArgumentError, "#{name} is #{text.inspect}, which is not a whole number" if text&.match?(/\A\z|\D/)

          text&.to_i
        end
      end
    end
    private_constant :LauncherEnv
  end
end
