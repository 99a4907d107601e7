# frozen_string_literal: true

# Loaded in every Ruby rank, before its script.

require_relative "complaint"

# The output is a pipe, which Ruby would buffer until the rank ends, and lose if it is killed.
$stdout.sync = true

# Slurm and systemd send SIGTERM to every process of a job, and the launcher passes its own on too. The first raises, as
# it does by default. A second would raise again, in the middle of an +ensure+ that saves a checkpoint.
raise_once = proc do
  current = trap("TERM") { nil }
  # A script's own handler may call the one that it has replaced.
  current.equal?(raise_once) ? Thread.main.raise(SignalException.new("TERM")) : trap("TERM", current)
end
trap("TERM", raise_once)
