// A call on tensors that peers cannot address, a tile at a time. slots.cu and multicast.cu say how a move is carried out.
//
// Block b takes every nth tile, and deals only with block b of each peer. A tile goes through up to three stages: a push to
// slots, a fold or copy from those, and a copy of the results from other slots. In phase p a block runs the first stage of its
// tile p, the second of tile p - 2 and the third of tile p - 4. It may begin once all peers have ended phase p - 2. So a flag has
// a whole phase in which to arrive, and four buffers of slots go round.
//
// The first warp signals and waits, the second works out the next phase's addresses, and the others move the data.
#pragma once
constexpr unsigned CALL_WORDS = 160;
#include "slot_call.cuh"

constexpr u32 STAGES = 3, MOVES_A_STAGE = 32, OPERANDS_A_STAGE = 96;
constexpr u32 LAG = 2, BUFFERS = 2 * LAG;
constexpr u32 SERVICE_WARPS = 2, DECODERS_A_STAGE = WARP / STAGES;

// The parameter's words go on with the tensors' addresses and a table. That starts with its batches. Each has the number of tiles
// in it and all before it, and then a word for each stage: the number of its moves, above the index of its first. The stage's
// operands follow its moves.
constexpr u32 BATCH_WORDS = 1 + STAGES;
// A move is its bytes, and a word that `Operands` reads.
constexpr u32 MOVE_WORDS = 2;
// An operand is a tensor's number above an offset, or the top bit and a slot's address.
constexpr u32 NUMBER_SHIFT = 43;
constexpr u64 IS_SLOT = 1ull << 63;

struct Operands {
  u16 first;  // among those of the stage
  u8 sources, targets;

  static DEVICE Operands of(u64 word) { return {u16(word), u8(word >> 16), u8(word >> 24)}; }
};

DEVICE u64 table(const SlotCall& call, u32 index) {
  return call.spilled_table ? load<u64>(call.spilled_table + 8 * u64(index)) : call.words[call.table_start + index];
}

DEVICE u64 tensor_of(const SlotCall& call, u64 operand) {
  const u32 number = operand >> NUMBER_SHIFT;
  const u64 start = call.spilled_tensors ? load<u64>(call.spilled_tensors + 8 * number) : call.words[2 * call.ranks + number];
  return start + operand % (1ull << NUMBER_SHIFT);
}

// One tile of one stage.
struct Stage {
  struct Entry {
    Operands operands;
    u8 width;  // 16 if the move is whole packs
    u32 bytes;
  };

  u64 addresses[OPERANDS_A_STAGE];  // in a move of whole packs, that of a tensor is odd
  Entry moves[MOVES_A_STAGE];
  u32 count;
};

// A tensor is touched once, so it should not push the slots out of the cache.
template <bool reads_tensor>
struct Streamed {
  static DEVICE Pack read(u64 base, u32 i, u32) {
    Pack pack;
    if (reads_tensor) load_streamed((base & ~1ull) + i * 16, pack.words);
    else load_vector((base & ~1ull) + i * 16, pack.words);
    return pack;
  }

  static DEVICE void write(u64 base, u32 i, u32, const Pack& pack) {
    if (base & 1) store_streamed((base & ~1ull) + i * 16, pack.words);
    else store_vector(base + i * 16, pack.words);
  }
};

// The batch that holds a tile, which is no earlier than `low`.
DEVICE u32 find_batch(const SlotCall& call, u32 low, u64 tile) {
  ROLLED for (u32 high = call.batches - 1, middle = low; low < high; middle = (low + high) / 2) {
    if (table(call, middle * BATCH_WORDS) > tile) high = middle;
    else low = middle + 1;
  }
  return low;
}

DEVICE void decode_move(const SlotCall& call, Stage& stage, u64 list, u32 index, u64 offset, u64 buffer) {
  const u32 at = u32(list) + index * MOVE_WORDS, first_operand = u32(list) + u32(list >> 32) * MOVE_WORDS;
  const u64 length = table(call, at), left = length > offset ? length - offset : 0;
  const Operands operands = Operands::of(table(call, at + 1));
  const u32 bytes = left < call.tile_bytes ? u32(left) : call.tile_bytes, end = operands.first + operands.sources + operands.targets;
  u32 low_bits = bytes % 16 ? 8 : 16;
  ROLLED for (u32 i = operands.first; i < end; i++) {
    const u64 operand = table(call, first_operand + i);
    stage.addresses[i] = operand & IS_SLOT ? operand - IS_SLOT + buffer : tensor_of(call, operand) + offset;
    low_bits |= u32(stage.addresses[i]);
  }
  const u8 width = low_bits & -low_bits;
  if (width == 16)
    ROLLED for (u32 i = operands.first; i < end; i++) stage.addresses[i] |= !(table(call, first_operand + i) & IS_SLOT);
  stage.moves[index] = {operands, width, bytes};
}

// `batch` is that of the last tile which this thread has decoded.
DEVICE void decode(const SlotCall& call, Stage (&stages)[STAGES], u64 phase, u32& batch) {
  const u32 number = Warp::index() / DECODERS_A_STAGE, lane = Warp::index() % DECODERS_A_STAGE;
  if (number >= call.stages) return;
  const u64 turn = phase - LAG * number, tile = turn * block_count() + block_index();
  u64 list = 0;
  if (phase >= LAG * number && tile < call.tiles) {
    batch = find_batch(call, batch, tile);
    list = table(call, batch * BATCH_WORDS + 1 + number);
    const u64 offset = (tile - (batch ? table(call, (batch - 1) * BATCH_WORDS) : 0)) * call.tile_bytes;
    const u64 buffer = (turn % BUFFERS * block_count() + block_index()) * call.buffer_bytes;
    ROLLED for (u32 i = lane; i < list >> 32; i += DECODERS_A_STAGE) decode_move(call, stages[number], list, i, offset, buffer);
  }
  if (lane == 0) stages[number].count = list >> 32;
}

// Each thread has up to eight packs in flight, if its registers also hold their accumulators.
template <class E>
constexpr int FOLD_DEPTH = accumulator_bytes<E> <= 16 ? 2 : 1;
constexpr int COPY_DEPTH = 8, FOLD_BATCH = 4;

// A whole piece has code of its own, in which the offsets are constants and take no registers.
template <class E>
DEVICE void carry(const Move<const u64*, Warp>& move) {
  const u32 packs = move.bytes / 16, own = move.offset + 16 * Warp::index();
  if (move.source_count == 1) {
    if (move.width < 16) copy<1>(move);
    else if (packs < WARP * COPY_DEPTH) copy_packs<Streamed<false>, 1>(move, move.offset, packs);
    else if (move.sources[0] & 1) copy_at<Streamed<true>, COPY_DEPTH>(move, own, 0, WARP * COPY_DEPTH);
    else copy_at<Streamed<false>, COPY_DEPTH>(move, own, 0, WARP * COPY_DEPTH);
  } else if constexpr (folds<E>) {
    if (move.width < 16) fold<E, 1, FOLD_BATCH>(move);
    else if (packs < WARP * FOLD_DEPTH<E>) fold_packs<E, Streamed<false>, 1, FOLD_BATCH>(move, move.offset, packs);
    else fold_at<E, Streamed<false>, FOLD_DEPTH<E>, FOLD_BATCH>(move, own, 0, WARP * FOLD_DEPTH<E>);
  }
}

// The moves are cut into what a warp loads at once, and the warps take those pieces in turn.
template <class E, class Carrier>
DEVICE void move_data(const SlotCall& call, const Stage (&stages)[STAGES]) {
  const u32 warps = thread_count() / WARP - SERVICE_WARPS;
  u32 next = thread_index() / WARP - SERVICE_WARPS;
  ROLLED for (u32 number = 0; number < call.stages; number++) {
    const Stage& stage = stages[number];
    ROLLED for (u32 i = 0; i < stage.count; i++) {
      const auto [operands, width, bytes] = stage.moves[i];
      constexpr u32 FOLDED = 16 * WARP * FOLD_DEPTH<E>, COPIED = 16 * WARP * COPY_DEPTH;
      const u32 size = operands.sources > 1 ? FOLDED : COPIED;
      const u32 pieces = operands.sources > 1 ? (bytes + FOLDED - 1) / FOLDED : (bytes + COPIED - 1) / COPIED;
      Move<const u64*, Warp> move = call.arithmetic<Warp>();
      move.sources = stage.addresses + operands.first, move.source_count = operands.sources;
      move.targets = move.sources + operands.sources, move.target_count = operands.targets;
      move.width = width;
      ROLLED for (; next < pieces; next += warps) {
        move.offset = next * size, move.bytes = bytes - next * size < size ? bytes - next * size : size;
        Carrier::carry_piece(call, number, move);
      }
      next -= pieces;
    }
  }
}

// Tells a peer that this block has ended that many phases, and waits until the peer's has too.
DEVICE bool exchange_flags(const SlotCall& call, u32 peer, u64 ended, bool is_last) {
  const u32 offset = (2 + block_index()) * MAILBOX_STRIDE;
  store_release(call.outbox(peer) + offset, ended, true);
  Spin spin = call.spin();
  ROLLED while (load_acquire(call.inbox(peer) + offset, true) < ended)
    if (!spin.goes_on(peer)) return false;
  // The peer sets it again only after this rank's next header.
  if (is_last) store<u64>(call.inbox(peer) + offset, 0);
  return true;
}

// A block takes half a multiprocessor, so that other kernels can run beside it.
#define TILE_KERNEL KERNEL(512, 2)

template <class E, class Carrier>
DEVICE void run_tiles(const SlotCall& call) {
  using Phases = Stage[2][STAGES];
  SHARED(Phases, decoded);
  const u64 launch = begin_launch(call);
  const u32 warp = thread_index() / WARP;
  const u64 phases = (call.tiles - block_index() + block_count() - 1) / block_count() + LAG * (call.stages - 1);

  // Step s runs phase s - 1, and makes phase s ready.
  u32 batch = 0;
  bool goes_on = block_sync_all(launch != FAILED);
  ROLLED for (u64 step = 0; step <= phases && goes_on; step++) {
    if (warp >= SERVICE_WARPS) {
      if (step > 0) move_data<E, Carrier>(call, decoded[(step - 1) % 2]);
    } else if (step < phases) {
      if (warp == 1) decode(call, decoded[step % 2], step, batch);
      else if (serves_peer(call) && step == 0) goes_on = exchange_headers(call, launch, thread_index());
      else if (serves_peer(call) && step >= LAG) goes_on = exchange_flags(call, thread_index(), step - 1, step + 1 == phases);
    }
    goes_on = block_sync_all(goes_on);
  }
  end_launch(call, launch + 1, goes_on);
}
