// The GPU executor: each block runs one lane of a plan, tile after tile. The grid holds as many
// instances of the plan as fit on the GPU at once; instances share nothing, and each takes every nth tile.
// A Carrier does the moves.
#pragma once
#include "barrier.cuh"
#include "move.cuh"

// What a block knows while it runs one tile.
struct Pass {
  u32 rows;    // the first word of the tile's rows in the table
  u64 offset;  // of this tile in every chunk
  u64 flags;   // of this instance's flags from instance 0's
  i64 epoch;
  u32 instance, instances;
  u64 packets;  // of this instance's and this tile's packet slots from the first
};

template <class Carrier>
DEVICE bool execute(const Call& call, const Pass& pass, const Instruction step, const Operand* operands) {
  using Places = u64[2 * MAX_RANKS];
  SHARED(Places, places);
  const u32 place_count = step.sources + step.targets;
  const Words row{call, pass.rows + (step.part == NO_PART ? 0 : step.part * call.row_words)};
  const Words scratch{call, call.rows * call.row_words};  // each unit's
  u64 offset = 0;
  u32 bytes = call.tile_bytes;
  if (step.part != NO_PART) {
    const u64 start = step.chunk * row[DETAIL];
    const u64 end = start + row[DETAIL] < row[BYTES] ? start + row[DETAIL] : row[BYTES];
    offset = start + pass.offset;
    if (offset + bytes > end) bytes = offset < end ? u32(end - offset) : 0;
  }

  ROLLED for (u32 i = thread_index(); i < place_count; i += thread_count()) {
    const Operand place = operands[step.waits + i];
    if (Carrier::has_packets && place.index == IN_PACKETS) places[i] = place.at + pass.packets + (u64(place.peer + 1) << SENDER_SHIFT);
    else places[i] = place.index < 0 ? row[place.at] + offset
                                     : scratch[place.at] + (u64(place.index) * pass.instances + pass.instance) * call.tile_bytes;
  }
  Carrier::begin(call, pass, bytes);
  // From the far end of the block, so that another warp waits while the first works out addresses.
  bool arrived = true;
  ROLLED for (u32 i = thread_count() - 1 - thread_index(); i < step.waits; i += thread_count()) {
    const Operand flag = operands[i];
    arrived &= await(call, flag.at + pass.flags, pass.epoch * flag.per_tile + flag.index, flag.peer);
  }
  if (!block_sync_all(arrived)) return false;

  const Move<const u64*> move{places, places + step.sources, step.sources, step.targets, 0, bytes, 16,
                  call.op, call.op == AVG && step.completes, {call.divisor, call.reciprocal},
                  call.scales && step.completes, call.scale};
  // It ends with a barrier, which puts every thread's writes before the release.
  if (!Carrier::carry(move)) return false;
  ROLLED for (u32 i = thread_count() - 1 - thread_index(); i < step.signals; i += thread_count()) {
    const Operand flag = operands[step.waits + place_count + i];
    store_release(flag.at + pass.flags, pass.epoch * flag.per_tile + flag.index, call.units > 1);
  }
  return true;
}

template <class Carrier>
DEVICE void run(const Call& call) {
  const Program& program = *pointer<const Program>(call.program);
  const bool has_barriers = !Carrier::has_packets || !call.stands_alone;
  if (has_barriers && !enter(call)) return;
  const u32 lane = block_index() % program.lanes, instance = block_index() / program.lanes;
  const u32 instances = block_count() / program.lanes;
  const u32 first = pointer<const u32>(program.starts)[lane], end = pointer<const u32>(program.starts)[lane + 1];
  i64* epoch = pointer<i64>(program.epochs) + block_index();
  Pass pass{0, 0, u64(instance) * program.channels * 8, *epoch, instance, instances, 0};

  ROLLED for (u64 next = instance; next < call.tiles; next += instances, pass.epoch++) {
    u64 tile = next;
    pass.rows = find_rows(call, program.parts, tile).first;
    pass.offset = tile * call.tile_bytes;
    if (Carrier::has_packets) pass.packets = (2 * instance + (pass.epoch & 1)) * program.packet_stride;
    ROLLED for (u32 i = first; i < end; i++) {
      const Instruction step = pointer<const Instruction>(program.instructions)[i];
      if (!execute<Carrier>(call, pass, step, pointer<const Operand>(program.operands) + step.first_operand)) return;
    }
  }
  block_sync();
  if (thread_index() == 0) *epoch = pass.epoch;
  leave(call, has_barriers);
}
