# frozen_string_literal: true

# Loaded in a rank, to tell the launcher if it fails only because of another. The layout of the file is ExitRecord's.

pid = Process.pid
exits = ENV.fetch("IGNIS_EXITS", "")
# The pages of the local ranks come after 130 others.
offset = 1024 * (130 + ENV.fetch("LOCAL_RANK", "0").to_i)
at_exit do
  kinds = %w[PeerLostError TimeoutError MismatchError].map { |name| "Ignis::Collective::#{name}" }
  causes = Enumerator.produce($!) { |error| error&.cause }.take(10) # rubocop:disable Style/SpecialGlobalVars
  cause = causes.find { |error| kinds.include?(error.class.name) }
  File.binwrite(exits, cause.message[0, 255], offset) if cause && Process.pid == pid && File.writable?(exits)
end
