# frozen_string_literal: true

require "digest/sha2"
require_relative "launcher_env"
require_relative "process_table"

module Ignis
  module Collective
    # Tells one user's jobs apart, since they all have the same token. An identity is a list of names, of which two
    # processes must have one in common, and the scheduler's id for the job, which counts if both have one.
    module JobIdentity
      ALLOCATIONS = %w[SLURM_JOB_ID PBS_JOBID LSB_JOBID FLUX_JOB_ID].freeze
      # Taken as the gem loads, before the program changes its title.
      COMMAND_LINE = ProcessTable.command(Process.pid).freeze
      # How many numbers in a command are tried as the rank.
      MOST_PLACES = 16
      # The whole of a number such as 0.1 or 1e-3, so that no part of it is taken for a rank.
      NUMBER = /((?:(?<![[:alnum:]])\.)?\d+(?:\.\d+)?(?:e[-+]?\d+)?)/ni

      class << self
        # For process +rank+ of a communicator of +world_size+, which may span more than one launch.
        def of_process(rank, world_size)
          name = LauncherEnv.text("IGNIS_JOB")
          name ||= LauncherEnv.launch_id if LauncherEnv.launched >= world_size
          name ? named(name) : of_commands(SCRIPT_DIGEST, own_commands(rank))
        end

        def named(name) = [[digest("name", name)], nil]

        # For a launcher that runs +program+ with +arguments+.
        def of_command(program, arguments)
          of_commands(text_digest(program), [join(File.basename(program), *arguments)])
        end

        # For another meeting of the same job at the same address.
        def for_purpose(identity, purpose)
          names, allocation = identity
          [names.map { |name| digest(name, purpose) }, allocation]
        end

        private

        def join(*words) = words.map(&:b).join("\0")
        def digest(*words) = Digest::SHA256.hexdigest(join(*words))

        def of_commands(contents, commands)
          allocation = ALLOCATIONS.filter_map { |name| LauncherEnv.text(name) }.first
          [commands.map { |command| digest("command", contents, command) }, allocation && digest(allocation)]
        end

        # A script counts by its contents, since hosts may keep it in different folders. The first line, which names the
        # interpreter, may differ by host too, and so may a compiled program.
        def text_digest(path)
          return "" unless File.file?(path) && File.readable?(path) && File.binread(path, 4) != "\x7FELF"

          digest(File.binread(path).sub(/\A#!.*/n, ""))
        end

        # This process's command from the script's name on, in each form that rank 0's may have.
        def own_commands(rank)
          start = COMMAND_LINE.index(Process.argv0.b)
          words = start ? [File.basename(Process.argv0), *COMMAND_LINE.drop(start + 1)] : COMMAND_LINE
          # torchrun gives all ranks the same arguments, but for this one.
          return [join(*words.grep_v(/\A--local[-_]rank=/n))] if LauncherEnv.text("TORCHELASTIC_RUN_ID")

          with_rank_as_zero(join(*words), [rank.to_s, LauncherEnv.text("LOCAL_RANK")])
        end

        # Processes that are started by hand often get their rank as an argument. Another argument may happen to be the
        # same number, so this gives the command with none, one, two or all of those numbers changed to 0.
        def with_rank_as_zero(command, ranks)
          pieces = command.split(NUMBER)
          places = pieces.each_index.select { |index| pieces[index] != "0" && ranks.include?(pieces[index]) }
          choices = (0..2).flat_map { |count| places.last(MOST_PLACES).combination(count).to_a } | [places]
          choices.map { |chosen| pieces.map.with_index { |piece, index| chosen.include?(index) ? "0" : piece }.join }
        end
      end

      # Taken as the gem loads too, before the program changes its folder or its user, or the script is edited.
      SCRIPT_DIGEST = text_digest(Process.argv0).freeze
    end
    private_constant :JobIdentity
  end
end
