# frozen_string_literal: true

# Shares one embedding table between processes. Each holds a quarter of its memory, and all read and write any
# row as if the whole table were their own.
#
#   ignis-collective run -n 4 examples/embedding_table.rb [ROWS]

require_relative "../lib/ignis/collective"

C = Ignis::Collective
WIDTH = 64
LOOKUPS = 200

# What a row holds at first, and the step that training adds to it.
def initial(row) = Array.new(WIDTH) { |column| ((row * 31) + column) % 1000 }
def trained(row) = initial(row).map { |number| number + 0.5 }

rows = Integer(ARGV.fetch(0, "100000"), exception: false)
abort "Usage: embedding_table.rb [ROWS]" unless rows&.positive?

comm = C::Communicator.from_env
env = C::DistributedEnv.new(comm)
table = C::DistributedBuffer.new(rows * WIDTH * 4, env:, location: comm.device == :cpu ? :host : :gpu)
weights = table.view(dtype: :float32)
row_at = ->(row) { weights.slice(row * WIDTH, WIDTH) }

# Each process fills a range of rows, which need not be its own shard.
first, count = comm.shard_range(rows, comm.rank)
(first...first + count).each_slice(4096) do |batch|
  weights.slice(batch.first * WIDTH, batch.size * WIDTH).copy_from(batch.flat_map { |row| initial(row) })
end
env.barrier

# All draw the same rows, and take turns at updating them, wherever they live.
hot = (0...rows).to_a.sample(LOOKUPS, random: Random.new(1))
hot.each_slice(comm.size).filter_map { |turn| turn[comm.rank] }.each do |row|
  row_at.call(row).then { |vector| vector.copy_from(vector.to_a.map { |number| number + 0.5 }) }
end
env.barrier

right = hot.count { |row| row_at.call(row).to_a == trained(row) }
shards = hot.map { |row| row * WIDTH * 4 / table.shard_size }.uniq.size
puts "rank #{comm.rank}: #{right} of #{hot.size} updated rows are right, " \
     "in #{shards} of #{table.num_shards} shards of #{table.shard_size >> 20} MiB on :#{table.location}"

table.destroy!
comm.destroy!
exit right == hot.size
