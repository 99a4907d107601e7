# frozen_string_literal: true

require_relative "distributed_buffer/assembly"

module Ignis
  module Collective
    # One contiguous range of addresses in every process, backed by one equal shard from each. A write by any
    # process to any shard is seen by all after a barrier.
    #
    #   table = DistributedBuffer.new(1 << 30, env: DistributedEnv.new(comm), location: :gpu)
    #   table.view(dtype: :float32).slice(row * width, width).to_a
    class DistributedBuffer
      # +total_size+ and +shard_size+ are in bytes. +location+ is +:gpu+ or +:host+.
      attr_reader :total_size, :shard_size, :num_shards, :location

      # Every process calls it, and either all succeed or all raise. +env+ is a {DistributedEnv}, or any object
      # with its methods. The size is rounded up to a whole number of granules a shard, and starts as zeros.
      def initialize(bytes, env:, location: :gpu, **unknown)
        assembly = Assembly.new(env)
        @memory = assembly.build(bytes, location) do
          raise ArgumentError, "unknown keyword: #{unknown.keys.first.inspect}" unless unknown.empty?
        end
        @location = location
        @shard_size = assembly.shard_size
        @num_shards = assembly.holders.size
        @total_size = shard_size * num_shards
        @shard_index = assembly.holders.index(env.rank)
        @destroyed = false
      end

      # A pointer to the start, as Buffer#to_ptr gives. The address differs from process to process.
      def ptr = memory.to_ptr

      # A Buffer over all of it, whoever holds the shards.
      def view(dtype: :float32) = Buffer.wrap(memory, dtype:)

      # A Buffer over this process's shard, or nil if it holds none.
      def local_shard(dtype: :float32)
        check_alive
        @shard_index && Buffer.wrap(memory.slice(@shard_index * shard_size, shard_size), dtype:)
      end

      # Unmaps the range here, and frees its views. It waits for no other process: a shard lasts for as long as
      # any process maps it.
      def destroy!
        @destroyed = true
        @memory&.free
        nil
      end

      def destroyed? = @destroyed

      def inspect = "#<#{self.class} #{location} #{num_shards} x #{shard_size} bytes#{" destroyed" if destroyed?}>"
      alias to_s inspect

      private

      def check_alive
        raise ArgumentError, "The DistributedBuffer has been destroyed" if destroyed?
      end

      def memory
        check_alive
        @memory or raise DeviceError, "This process has no GPU, so it cannot address a DistributedBuffer on GPUs"
      end
    end
  end
end
