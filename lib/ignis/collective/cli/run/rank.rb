# frozen_string_literal: true

# Loaded in every rank, before its script.

# The output is a pipe, which Ruby would buffer until the rank ends, and lose if it is killed.
$stdout.sync = true

# Tells the launcher if this rank fails only because another has.
pid = Process.pid
exits = ENV.fetch("IGNIS_EXITS", nil)
offset = ENV.values_at("WORLD_SIZE", "RANK").sum(&:to_i)
at_exit do
  causes = Enumerator.produce($!) { |error| error&.cause }.take(10) # rubocop:disable Style/SpecialGlobalVars
  lost = defined?(Ignis::Collective::PeerLostError) && causes.any?(Ignis::Collective::PeerLostError)
  File.binwrite(exits, "\1", offset) if lost && Process.pid == pid && File.writable?(exits)
end
