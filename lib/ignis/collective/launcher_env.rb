# frozen_string_literal: true

require "digest/sha2"
require_relative "launcher_env/family"
require_relative "launcher_env/hydra"
require_relative "launcher_env/other_launchers"

module Ignis
  module Collective
    # Reads a process's place in a job from the variables that its launcher sets.
    module LauncherEnv
      class << self
        # With no launcher, a world of one.
        def place
          family = innermost
          return alone unless family

          world_size = number(family.world_size, 1..)
          rank = number(family.rank, 0...world_size, family.world_size) || (0 if world_size == 1)
          raise ArgumentError, "#{family.world_size} is #{world_size}, but #{family.rank} is not set" unless rank

          check_agreement(family, world_size) unless family == TORCHRUN && ENV.key?("RANK")
          { rank:, world_size:, local_rank: local_rank(family, world_size) || rank }
        end

        # Whether the launcher has started this process for a job that is running already.
        def joining? = !text("IGNIS_JOIN").nil?

        # A newcomer's other variables need not describe a world.
        def joining_local_rank = FAMILIES.lazy.filter_map { |family| number(family.local_rank, 0..) }.first || 0

        # How far the job may grow, if that is limited.
        def most_ranks = number("IGNIS_MAX_RANKS", 1..Native::MAX_RANKS)

        # Where rank 0 listens, if the variables say. A name that starts with "@" is a Unix socket's.
        def master
          return text("IGNIS_MASTER") if text("IGNIS_MASTER")
          return own_socket(launch_id || Hydra.parent) unless text("MASTER_ADDR") && text("MASTER_PORT")
          return tcp_master(0) unless text("TORCHELASTIC_USE_AGENT_STORE") == "True"

          # torchrun's agent listens at MASTER_PORT itself.
          own_socket("#{launch_id} #{text("MASTER_PORT")}") || tcp_master(1)
        end

        # Where a newcomer may find a job that spans nodes, if the launcher says. The first is the master address.
        def masters = (text("IGNIS_MASTERS")&.split(",") unless text("IGNIS_MASTER"))

        def address(host, port) = "#{host.b.count(":") > 1 && !host.start_with?("[") ? "[#{host}]" : host}:#{port}"

        # OMP_NUM_THREADS for each of that many processes on this machine. LibTorch and BLAS would start a thread a core
        # in every one, and those spin against each other.
        def math_threads(processes) = ENV.fetch("OMP_NUM_THREADS") { [Native.host_threads / processes, 1].max.to_s }

        # Whether some of the launcher's processes are on other hosts or may come to be, or nil if it does not say.
        def spread?
          return true if masters

          same_world.map(&:spread?).compact.first if launched > 1
        end

        # How many processes the launcher has started.
        def launched = innermost&.then { |family| text(family.world_size).to_i } || 1

        # What tells this launch from every other, if the launcher gives it an id.
        def launch_id = same_world.lazy.filter_map(&:launch_id).first

        # A variable's value, or nil if it is empty.
        def text(name) = ENV.fetch(name, "").then { |value| value unless value.empty? }

        private

        def tcp_master(offset) = address(text("MASTER_ADDR"), number("MASTER_PORT", 1..65_535) + offset)

        # A batch script often exports WORLD_SIZE and leaves the rank to srun, so a family with both comes first.
        def innermost
          present = FAMILIES.select(&:present?)
          present.find { |family| ENV.key?(family.rank) } || present.first
        end

        # The families that describe the innermost's processes. The others fill in what that one lacks, as Slurm's do
        # for a script that copies SLURM_PROCID to RANK.
        def same_world
          family = innermost or return []
          return [family] if family == TORCHRUN && text("TORCHELASTIC_RUN_ID")

          FAMILIES.select { |other| other.present? && text(other.world_size) == text(family.world_size) }
        end

        def alone
          family = FAMILIES.find { |known| ![nil, "0"].include?(text(known.rank)) }
          if family
            raise ArgumentError, "#{family.rank} is #{text(family.rank).inspect}, but #{family.world_size} is not set"
          end

          OtherLaunchers.check(is_size_known: false)
          { rank: 0, world_size: 1, local_rank: 0 }
        end

        def check_agreement(family, world_size)
          OtherLaunchers.check(is_size_known: true) if world_size == 1
          exported = number("WORLD_SIZE", 1..)
          return if exported.nil? || exported == world_size

          raise ArgumentError, "WORLD_SIZE is #{exported}, but #{family.world_size} is #{world_size}. " \
                               "Unset WORLD_SIZE, or set RANK in each process too"
        end

        def local_rank(innermost, world_size)
          family = same_world.find { |other| ENV.key?(other.local_rank) && text(other.rank) == text(innermost.rank) }
          family ||= innermost
          return number(family.local_rank, 0..) if world_size == 1

          local_size = family.local_size && number(family.local_size, 1..world_size, family.world_size)
          number(family.local_rank, 0...(local_size || world_size), local_size ? family.local_size : family.world_size)
        end

        # A job that has a name and stays on one host needs no port.
        def own_socket(name)
          return unless name && spread? == false

          "@#{Digest::SHA256.hexdigest("#{Process.uid} #{name}")[0, 24]}"
        end

        # +bound+ is the variable that +range+ comes from.
        def number(name, range, bound = nil)
          value = ENV.fetch(name, nil) or return
          raise ArgumentError, "#{name} is #{value.inspect}, which is not a whole number" if value.b.match?(/\A\z|\D/)
          return value.to_i if range.cover?(value.to_i)

          allowed = range.end ? "from #{range.min} to #{range.max}" : "at least #{range.min}"
          raise ArgumentError, "#{name} is #{value}, but must be #{allowed}#{" as #{bound} is #{text(bound)}" if bound}"
        end
      end
    end
    private_constant :LauncherEnv
  end
end
