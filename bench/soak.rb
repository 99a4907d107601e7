# frozen_string_literal: true

# Random collectives with random kills: ruby bench/soak.rb KILLS SEED GPUS

require_relative "../spec/support/soak"

kills, seed, gpus = ARGV.map { |text| Integer(text, exception: false) }
abort "Usage: soak.rb KILLS SEED GPUS" unless kills&.positive? && seed && gpus

delays = Soak.new(seed:, env: { "SPEC_GPUS" => gpus.to_s }).run(kills).delays.sort.map { |seconds| seconds * 1000 }
puts format("%<kills>d kills, no hang and no wrong result. The last survivor raised after %<median>.0f ms " \
            "(median), %<most>.0f ms at most.", kills:, median: delays[delays.size / 2], most: delays.last)
