# frozen_string_literal: true

# Loaded in every rank, before its script.

# The output is a pipe, which Ruby would buffer until the rank ends, and lose if it is killed.
$stdout.sync = true

# Tells the launcher if this rank fails only because of another. The layout of the file is Job's.
pid = Process.pid
exits = ENV.fetch("IGNIS_EXITS", nil)
offset = 256 * (ENV.fetch("LOCAL_RANK", "0").to_i + 1)
at_exit do
  kinds = %w[PeerLostError TimeoutError MismatchError].map { |name| "Ignis::Collective::#{name}" }
  causes = Enumerator.produce($!) { |error| error&.cause }.take(10) # rubocop:disable Style/SpecialGlobalVars
  cause = causes.find { |error| kinds.include?(error.class.name) }
  File.binwrite(exits, cause.message.byteslice(0, 256), offset) if cause && Process.pid == pid && File.writable?(exits)
end
