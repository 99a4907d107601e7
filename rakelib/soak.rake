# frozen_string_literal: true

desc "Run random collectives through random faults: FAULTS (20), SEED (1), GPUS to share the ranks out over (0)"
task soak: :compile do
  ruby "bench/soak.rb", *{ "FAULTS" => "20", "SEED" => "1", "GPUS" => "0" }.map { |name, usual| ENV.fetch(name, usual) }
end
