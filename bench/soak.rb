# frozen_string_literal: true

# Random collectives with random faults: ruby bench/soak.rb FAULTS SEED GPUS

require_relative "../spec/support/soak"

faults, seed, gpus = ARGV.map { |text| Integer(text, exception: false) }
abort "Usage: soak.rb FAULTS SEED GPUS" unless faults&.positive? && seed && gpus

soak = Soak.new(seed:, env: { "SPEC_GPUS" => gpus.to_s }).run(faults)
counts = soak.counts.sort.map { |kind, count| "#{count} #{kind}" }
puts "#{faults} faults, no hang and no wrong result: #{counts.join(", ")}."
delays = soak.delays.sort.map { |seconds| (seconds * 1000).round }
median = delays[delays.size / 2]
puts "After a kill, the last survivor raised in #{median} ms (median), #{delays.last} ms at most." if median
