# frozen_string_literal: true

module Ignis
  module Collective
    # Reads a process's place in a job from the variables that its launcher sets.
    module LauncherEnv
      # A launcher's variables. +job+ are those that tell one of its jobs from another.
      Family = Struct.new(:rank, :world_size, :local_rank, :local_size, :job)

      # torchrun's, Open MPI's and Slurm's. Launchers nest, so all values come from the first that is present.
      FAMILIES = [
        Family.new("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE",
                   %w[TORCHELASTIC_RUN_ID TORCHELASTIC_RESTART_COUNT]),
        Family.new("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
                   "OMPI_COMM_WORLD_LOCAL_SIZE",
                   %w[PMIX_NAMESPACE OMPI_MCA_ess_base_jobid OMPI_MCA_orte_precondition_transports]),
        *%w[SLURM_STEP_NUM_TASKS SLURM_NTASKS].map do |size|
          Family.new("SLURM_PROCID", size, "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE", %w[SLURM_JOB_ID SLURM_STEP_ID])
        end
      ].freeze
      # Slurm's numbers from here on are for a batch script or a shell, which +srun+ has not started.
      SPECIAL_STEPS = 0xffff_fff0

      class << self
        # With no launcher, a world of one.
        def place
          family = present_family
          return alone unless family

          world_size = number(family.world_size, 1..)
          rank = number(family.rank, 0...world_size, family.world_size) || (0 if world_size == 1)
          raise ArgumentError, "#{family.world_size} is #{world_size}, but #{family.rank} is not set" unless rank

          { rank:, world_size:, local_rank: local_rank(family, world_size) || rank }
        end

        # Where rank 0 listens, if the variables say. A name that starts with "@" is a Unix socket's.
        def master
          return text("IGNIS_MASTER") if text("IGNIS_MASTER")
          return own_socket unless text("MASTER_ADDR") && text("MASTER_PORT")

          # torchrun's agent listens at MASTER_PORT itself.
          text("TORCHELASTIC_USE_AGENT_STORE") == "True" ? own_socket || tcp_master(1) : tcp_master(0)
        end

        def address(host, port) = "#{host.sub(/\A[^\[]*:.*:.*/) { |ipv6| "[#{ipv6}]" }}:#{port}"

        # Whether the launcher says that some of its processes are on other hosts.
        def spread?
          family = present_family or return false
          return text("SLURM_STEP_NUM_NODES").to_i > 1 if family.rank == "SLURM_PROCID"

          ![nil, text(family.world_size)].include?(text(family.local_size))
        end

        def job = present_family&.job&.filter_map { |name| text(name) }&.join(" ") || ""

        private

        def text(name) = ENV.fetch(name, "").then { |value| value.scrub unless value.empty? }

        def tcp_master(offset) = address(text("MASTER_ADDR"), number("MASTER_PORT", 1..65_535) + offset)

        def present_family
          in_step = text("SLURM_STEP_ID")&.to_i&.<(SPECIAL_STEPS)
          FAMILIES.find { |family| ENV.key?(family.world_size) && (in_step || family.world_size != "SLURM_NTASKS") }
        end

        def alone
          family = FAMILIES.find { |known| ![nil, "0"].include?(text(known.rank)) }
          return { rank: 0, world_size: 1, local_rank: 0 } unless family

          raise ArgumentError, "#{family.rank} is #{text(family.rank).inspect}, but #{family.world_size} is not set"
        end

        def local_rank(family, world_size)
          return number(family.local_rank, 0..) if world_size == 1

          local_size = number(family.local_size, 1..world_size, family.world_size) unless family.rank == "SLURM_PROCID"
          number(family.local_rank, 0...(local_size || world_size), local_size ? family.local_size : family.world_size)
        end

        # A job that has a name and stays on one host needs no port.
        def own_socket
          family = present_family
          return if family.nil? || job.empty?
          return unless text("SLURM_STEP_NUM_NODES") == "1" || text(family.local_size) == text(family.world_size)
          return if family.rank == "RANK" && !text("MASTER_PORT")

          require "digest/sha2"
          "@#{Digest::SHA256.hexdigest([Process.uid, job, text("MASTER_PORT")].join(" "))[0, 24]}"
        end

        # +bound+ is the variable that +range+ comes from.
        def number(name, range, bound = nil)
          value = ENV.fetch(name, nil)&.scrub
          raise ArgumentError, "#{name} is #{value.inspect}, which is not a whole number" if value&.match?(/\A\z|\D/)
          return value&.to_i if value.nil? || range.cover?(value.to_i)

          allowed = range.end ? "from #{range.min} to #{range.max}" : "at least #{range.min}"
          raise ArgumentError, "#{name} is #{value}, but must be #{allowed}#{" as #{bound} is #{text(bound)}" if bound}"
        end
      end
    end
    private_constant :LauncherEnv
  end
end
