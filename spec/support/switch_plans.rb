# frozen_string_literal: true

require "json"

# Right plans with switch channels, as Hashes in MSCCL++'s format. Together they use every switch op.
module SwitchPlans
  class << self
    def all = [all_reduce(4), staged(4), two_level, all_gather(4), packets(4), reduce_scatter(4)]

    # Each rank folds two chunks of all inputs, and stores them back.
    def all_reduce(size)
      file("allreduce", size, chunks: [2 * size, 2 * size, 0], switches: "i") do |me|
        [[*meet(size), fold(switched(2 * me, 2)), *meet(size)]]
      end
    end

    # Only the scratch is on the switch. One thread block fills and drains it, and two share the fold between.
    def staged(size)
      file("allreduce", size, chunks: [size, size, size], switches: "s", inplace: false) do |me|
        fill, drain = [%w[i s], %w[s o]].map { |from, to| Array.new(size) { move("copy", local(from, _1), local(to, _1)) } }
        barrier = { name: "barrier", barrier_id: 0, num_threadblocks: 2 }
        first, second = [0, 1].map { [barrier, { **fold(switched(me)), tbg_info: { tb_id: _1, tbg_size: 2 } }, barrier] }
        [[*fill, *meet(size), *first, *meet(size), *drain], second]
          .map { |ops| [{ name: "pipeline", iter_context: { unit_size: 4096, num_chunks: 1 }, ops: }] }
      end
    end

    # Four ranks in a square, which fold along its rows and then its columns. A thread block lists the two in reverse.
    def two_level
      plan = file("allreduce", 4, chunks: [2, 2, 0], switches: "i") do |me|
        [[*meet(4), fold(switched(me % 2, channel: 1)), *meet(4), fold(switched(me / 2, channel: 0)), *meet(4)]]
      end
      plan[:gpus].each do |gpu|
        gpu[:channels].last[:rank_groups] = [1, 2].map { { size: 2, ranks: [gpu[:id], gpu[:id] ^ _1] } }
        gpu[:threadblocks].first[:channels].last[:channel_ids] = [1, 0]
      end
      plan
    end

    def all_gather(size)
      file("allgather", size, chunks: [1, size, 0], switches: "o", inplace: false) do |me|
        [[*meet(size), move("gstore", local("i", 0), switched(me)), *meet(size)]]
      end
    end

    # A rank stores its packets over themselves, while another of its thread blocks reads them.
    def packets(size)
      file("allgather", size, chunks: [1, size, size], switches: "s", use_double_scratch_buffer: true) do |me|
        [[move("cpkt", local("i", 0), local("s", me)), move("gstorepkt", local("s", me), switched(me))],
         Array.new(size) { move("upkt", local("s", _1), local("o", _1)) }]
      end
    end

    def reduce_scatter(size)
      file("reducescatter", size, chunks: [size, 1, 0], switches: "i", inplace: false) do |me|
        load = { name: "glre", buffer_type: "i", buffer_offset: me, size: 1, dst_chunk: { rank: me, **local("o", 0) }, channel_ids: [0] }
        [[*meet(size), load, *meet(size)]]
      end
    end

    private

    def local(type, index) = { type:, index:, size: 1 }
    def switched(index, size = 1, channel: 0) = { switch_channel_id: channel, index:, size: }
    def move(name, source, target) = { name:, src_buff: [source], dst_buff: [target], channel_type: name.start_with?("g") ? "switch" : "none" }
    def fold(chunks) = move("glres", chunks, chunks.dup)
    def meet(size) = %w[rlxsignal rlxwait].map { { name: _1, channel_type: "memory", channel_ids: [*0...(size - 1)] } }

    # Every rank has a channel to each other rank, and a switch channel for the buffer +switches+. +chunks+ are those of
    # the input, the output and the scratch. The block gives the ops of each of a rank's thread blocks.
    def file(collective, size, chunks:, switches:, **top)
      gpus = Array.new(size) do |id|
        channels = [{ channel_type: "memory", connected_to: [*0...size] - [id] },
                    { channel_type: "switch", buffer_type: switches, rank_groups: [{ size:, ranks: [*0...size] }] }]
        threadblocks = yield(id).each_with_index.map do |ops, tb|
          { id: tb, ops:, channels: [{ channel_type: "memory", channel_ids: [*0...(size - 1)] }, { channel_type: "switch", channel_ids: [0] }] }
        end
        { id:, **%i[input_chunks output_chunks scratch_chunks].zip(chunks).to_h, channels:, threadblocks: }
      end
      { name: "switched", collective:, inplace: true, gpus:, **top }
    end
  end
end
