// The sends and receives of one call between processes, streamed through slots. Only their ends take part.
//
// The messages from one rank to another share a channel, whose lanes take their tiles in turn. A lane is a ring of slots in the
// receiver's area. Each channel has blocks of its own, so none waits for another. In step s a block waits until the slot for its
// tile s is ready, copies tile s - 1, and tells the peer of tile s - 2. A warp each does the first and the last.
constexpr unsigned CALL_WORDS = 160;
#include "slot_call.cuh"

constexpr u32 SERVICE_THREADS = 2 * WARP, SLOTS_A_LANE = 4, STEPS_KEPT = 4;
// A slot is what a whole block loads at once.
constexpr u32 DATA_THREADS = 14 * WARP, DEPTH = 8, SLOT_BYTES = 16 * DEPTH * DATA_THREADS;
// A lane's flags are a word for each slot, with the count of its last tile above that tile's signature, and then the count of
// tiles that the peer has taken.
constexpr u32 TAKEN_FLAG = 8 * SLOTS_A_LANE;
// In a rank's mailbox for itself, the tiles that it has sent and received so far: u32[peers][2][MOST_LANES].
constexpr u32 COUNTS_START = 256;

// One message. The parameter's words go on with these.
struct Leg {
  static constexpr u32 WORDS = 4, TILE_SHIFT = 43;

  u64 tensor, bytes, ring;
  u32 tile_bytes, signature;
  u8 peer, sends, lanes, first_block, blocks;

  static DEVICE Leg of(const SlotCall& call, u32 index) {
    const u32 at = call.table_start + index * WORDS;
    const u64 size = call.words[at + 1], rest = call.words[at + 3];
    return {call.words[at], size % (1ull << TILE_SHIFT), call.words[at + 2], u32(size >> TILE_SHIFT), u32(rest),
            u8(rest >> 32 & 127), u8(rest >> 39 & 1), u8(rest >> 40), u8(rest >> 48), u8(rest >> 56)};
  }
};

struct Tile {
  u64 offset;
  u32 lane;
  bool exists;

  // An empty message has one, so that its signatures meet.
  static DEVICE Tile at(const Leg& leg, u64 offset, u32 lane) { return {offset, lane, offset == 0 || offset < leg.bytes}; }

  DEVICE u32 flags() const { return LANE_FLAGS_START + lane * MAILBOX_STRIDE; }

  // This block's next.
  DEVICE Tile next(const Leg& leg) const {
    const u32 first = block_index() - leg.first_block, step = lane + leg.blocks < leg.lanes ? leg.blocks : leg.lanes - lane + first;
    return at(leg, offset + step * leg.tile_bytes, (lane + step) % leg.lanes);
  }
};

// Waits until the tile's slot is free, or full. `count` gets the number of tiles before it in its lane.
DEVICE bool await_slot(const SlotCall& call, const Leg& leg, const Tile tile, u32& count) {
  const u64 counter = call.state + COUNTS_START + 4 * ((2 * leg.peer + leg.sends) * MOST_LANES + tile.lane);
  const u64 flags = call.inbox(leg.peer) + tile.flags();
  const u32 before = count = load<u32>(counter);
  store(counter, before + 1);
  Spin spin = call.spin();
  if (leg.sends) {
    ROLLED while (before - u32(load_acquire(flags + TAKEN_FLAG, true)) >= SLOTS_A_LANE)
      if (!spin.goes_on(leg.peer)) return false;
    return true;
  }
  u64 flag;
  ROLLED while ((flag = load_acquire(flags + before % SLOTS_A_LANE * 8, true)) >> 32 != u32(before + 1))
    if (!spin.goes_on(leg.peer)) return false;
  return u32(flag) == leg.signature || give_up(call.status, RANK_DIFFERS, leg.peer);
}

DEVICE void hand_over(const SlotCall& call, const Leg& leg, const Tile tile, u32 count) {
  const u64 flags = call.outbox(leg.peer) + tile.flags();
  if (leg.sends) store_release(flags + count % SLOTS_A_LANE * 8, u64(count + 1) << 32 | leg.signature, true);
  else store_release_local(flags + TAKEN_FLAG, count + 1);
}

struct DataThreads {
  static DEVICE u32 index() { return thread_index() - SERVICE_THREADS; }
  static DEVICE u32 count() { return thread_count() - SERVICE_THREADS; }
};

// A tensor is touched once, so it should not push the slots out of the cache. The offsets are constants, and take no registers.
DEVICE void copy_whole_slot(u64 source, u64 target, bool sends) {
  constexpr u32 STRIDE = 16 * DATA_THREADS;
  const u32 own = 16 * DataThreads::index();
  Pack data[DEPTH];
  if (sends) {
    UNROLL for (u32 d = 0; d < DEPTH; d++) load_streamed(source + own + d * STRIDE, data[d].words);
    UNROLL for (u32 d = 0; d < DEPTH; d++) store_vector(target + own + d * STRIDE, data[d].words);
  } else {
    UNROLL for (u32 d = 0; d < DEPTH; d++) load_vector(source + own + d * STRIDE, data[d].words);
    UNROLL for (u32 d = 0; d < DEPTH; d++) store_streamed(target + own + d * STRIDE, data[d].words);
  }
}

DEVICE void copy_tile(const Leg& leg, const Tile tile, u32 count) {
  const u64 tensor = leg.tensor + tile.offset, slot = leg.ring + (tile.lane * SLOTS_A_LANE + count % SLOTS_A_LANE) * SLOT_BYTES;
  const u64 source = leg.sends ? tensor : slot, target = leg.sends ? slot : tensor, left = leg.bytes - tile.offset;
  const u32 low_bits = u32(tensor) | 16, bytes = left < leg.tile_bytes ? u32(left) : leg.tile_bytes;
  if (bytes == SLOT_BYTES && tensor % 16 == 0) copy_whole_slot(source, target, leg.sends);
  else copy<4>(Move<const u64*, DataThreads>{&source, &target, 1, 1, 0, bytes, low_bits & -low_bits});
}

DEVICE bool carry(const SlotCall& call, const Leg& leg) {
  using Counts = u32[STEPS_KEPT];
  SHARED(Counts, counts);
  const u32 first_lane = block_index() - leg.first_block;
  Tile awaited = Tile::at(leg, first_lane * leg.tile_bytes, first_lane), copied{}, ended{};
  ROLLED for (u32 step = 0; awaited.exists || copied.exists || ended.exists; step++) {
    bool goes_on = true;
    if (thread_index() == 0 && awaited.exists) goes_on = await_slot(call, leg, awaited, counts[step % STEPS_KEPT]);
    else if (thread_index() >= SERVICE_THREADS && copied.exists) copy_tile(leg, copied, counts[(step - 1) % STEPS_KEPT]);
    else if (thread_index() == WARP && ended.exists) hand_over(call, leg, ended, counts[(step - 2) % STEPS_KEPT]);
    if (!block_sync_all(goes_on)) return false;
    ended = copied, copied = awaited, awaited = awaited.next(leg);
  }
  return true;
}

KERNEL(512, 2) message(BY_VALUE SlotCall call) {
  const u64 launches = begin_launch(call);
  bool goes_on = block_sync_all(launches != FAILED);
  ROLLED for (u32 index = 0; index < call.legs && goes_on; index++)
    if (const Leg leg = Leg::of(call, index); block_index() - leg.first_block < leg.blocks) goes_on = carry(call, leg);
  end_launch(call, launches, goes_on);
}
