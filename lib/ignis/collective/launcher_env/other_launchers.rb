# frozen_string_literal: true

module Ignis
  module Collective
    module LauncherEnv
      # Launchers whose ranks we cannot place. A process of theirs must not take itself for the whole job.
      module OtherLaunchers
        # The variables for a process's number, and for how many processes or hosts there are.
        VARIABLES = {
          "a PMIx launcher" => ["PMIX_RANK", nil],
          "Cray PALS" => ["PALS_RANKID", nil],
          "Cray ALPS" => ["ALPS_APP_PE", nil],
          "mpiexec -pmi-port" => ["PMI_ID", nil],
          "MVAPICH" => %w[MV2_COMM_WORLD_RANK MV2_COMM_WORLD_SIZE],
          "mpirun_rsh" => %w[MPIRUN_RANK MPIRUN_NPROCS],
          "Platform MPI" => %w[MPI_RANKID MPI_NRANKS],
          "Flux" => %w[FLUX_TASK_RANK FLUX_JOB_SIZE],
          "jsrun" => %w[JSM_NAMESPACE_RANK JSM_NAMESPACE_SIZE],
          "IBM POE" => %w[MP_CHILD MP_PROCS],
          "HTCondor" => %w[_CONDOR_PROCNO _CONDOR_NPROCS],
          "horovodrun" => %w[HOROVOD_RANK HOROVOD_SIZE],
          "AWS Batch" => %w[AWS_BATCH_JOB_NODE_INDEX AWS_BATCH_JOB_NUM_NODES],
          "Kubeflow" => %w[PET_NODE_RANK PET_NNODES],
          "SkyPilot" => %w[SKYPILOT_NODE_RANK SKYPILOT_NUM_NODES],
          "a LeaderWorkerSet" => %w[LWS_WORKER_INDEX LWS_GROUP_SIZE],
          "SageMaker" => [nil, "SM_HOST_COUNT"]
        }.freeze
        # Variables that a job of one process may have too, each with the value that it has then.
        SIGNS = { "PBS_VNODENUM" => 0, "NODE_RANK" => 0, "GROUP_RANK" => 0, "LOCAL_RANK" => 0, "NNODES" => 1,
                  "LOCAL_WORLD_SIZE" => 1, "LSF_PM_TASKID" => 1, "DMLC_NUM_WORKER" => 1 }.freeze

        class << self
          # Raises if there is a sign of other processes. +is_size_known+ says that a known launcher has a world of one.
          def check(is_size_known:)
            VARIABLES.each do |launcher, (rank, size)|
              refuse(launcher, size) if above?(size, 1)
              refuse(launcher, rank) if above?(rank, 0)
              # With no count, the first of several processes looks like the only one.
              refuse(launcher, rank) if size.nil? && !is_size_known && LauncherEnv.text(rank)
            end
            SIGNS.each { |name, alone| refuse("a launcher", name) if !is_size_known && above?(name, alone) }
          end

          private

          def above?(name, limit) = !name.nil? && LauncherEnv.text(name).to_i > limit

          def refuse(launcher, name)
            raise ArgumentError,
                  "#{name} is #{LauncherEnv.text(name).inspect}, so #{launcher} may have started other processes, " \
                  "and their ranks are not known. Set RANK, WORLD_SIZE, LOCAL_RANK, MASTER_ADDR and MASTER_PORT in " \
                  "each, or start them with `ignis-collective run`. To run alone, set RANK=0 and WORLD_SIZE=1"
          end
        end
      end
    end
  end
end
