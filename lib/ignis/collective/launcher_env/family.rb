# frozen_string_literal: true

module Ignis
  module Collective
    module LauncherEnv
      # The names of one launcher's variables.
      class Family
        attr_reader :rank, :world_size, :local_rank, :local_size

        # +ids+ are the variables that tell one launch from another.
        def initialize(rank:, world_size:, local_rank:, local_size: nil, ids: [])
          @rank = rank
          @world_size = world_size
          @local_rank = local_rank
          @local_size = local_size
          @ids = ids
        end

        def present? = ENV.key?(world_size)

        # Nil if the launcher does not say.
        def spread? = text(local_size)&.then { |count| count != text(world_size) }

        def launch_id
          id = @ids.filter_map { |name| text(name) }.join(" ")
          # "none" is torchrun's default.
          id unless ["", "none"].include?(id)
        end

        private

        def text(name) = LauncherEnv.text(name)
      end

      # MPICH's and Intel MPI's +mpiexec+, and others that speak PMI. They have no variable for the launch.
      class PmiFamily < Family
        def launch_id = (Hydra.launch_id(is_spread: spread?) if text(local_size))
      end

      # srun.
      class SlurmFamily < Family
        # Slurm's step numbers from here on are for a batch script or a shell, which +srun+ has not started.
        SPECIAL_STEPS = 0xffff_fff0

        # A batch script has SLURM_NTASKS too.
        def present? = super && (world_size == "SLURM_STEP_NUM_TASKS" || in_step?)
        def spread? = text("SLURM_STEP_NUM_NODES")&.then { |count| count != "1" }

        private

        def in_step? = (text("SLURM_STEP_ID") || SPECIAL_STEPS).to_i < SPECIAL_STEPS
      end

      # These are also the variables of <tt>ignis-collective run</tt>, and those that users set by hand.
      TORCHRUN = Family.new(rank: "RANK", world_size: "WORLD_SIZE", local_rank: "LOCAL_RANK",
                            local_size: "LOCAL_WORLD_SIZE", ids: %w[TORCHELASTIC_RUN_ID])

      # Launchers nest, and those that run inside others come first.
      FAMILIES = [
        TORCHRUN,
        Family.new(rank: "OMPI_COMM_WORLD_RANK", world_size: "OMPI_COMM_WORLD_SIZE",
                   local_rank: "OMPI_COMM_WORLD_LOCAL_RANK", local_size: "OMPI_COMM_WORLD_LOCAL_SIZE",
                   ids: %w[PMIX_NAMESPACE OMPI_MCA_ess_base_jobid OMPI_MCA_orte_precondition_transports]),
        PmiFamily.new(rank: "PMI_RANK", world_size: "PMI_SIZE", local_rank: "MPI_LOCALRANKID",
                      local_size: "MPI_LOCALNRANKS"),
        *%w[SLURM_STEP_NUM_TASKS SLURM_NTASKS SLURM_NPROCS].map do |world_size|
          SlurmFamily.new(rank: "SLURM_PROCID", world_size:, local_rank: "SLURM_LOCALID",
                          ids: %w[SLURM_JOB_ID SLURM_STEP_ID])
        end
      ].freeze
    end
  end
end
