// What the two kernels that move tensors through slots have in common: their parameter, and how a launch begins and ends.
// ext/core/src/exec/gpu/slots/abi.rs mirrors the layouts.
//
// Every rank makes the same launches in the same order. Each begins by sending a header to every peer, and writes no tensor
// before it has all of theirs. A header also shows that its rank has finished the launch before, so no launch needs a barrier
// at its end.
#pragma once
#include "barrier.cuh"
#include "move.cuh"

constexpr u32 STAGES = 3;
constexpr u32 MOVES_A_STAGE = 32, OPERANDS_A_STAGE = 96;
// A mailbox has a header for even launches, one for odd ones, and then a flag for each block, this far apart.
constexpr u32 MAILBOX_STRIDE = 64;
constexpr u32 PACKET_SET_BYTES = 1 << 20;

// A table starts with its batches. Each has the number of tiles in it and all before it, and then a word for each stage:
// the number of its moves, above the index of its first. The stage's operands follow its moves.
constexpr u32 BATCH_WORDS = 1 + STAGES;
// A move is its bytes, and a word that `Operands` reads.
constexpr u32 MOVE_WORDS = 2;
// An operand is a tensor's number above an offset. Or it has the top bit, and then the rank that fills a slot above the
// slot's address.
constexpr u32 NUMBER_SHIFT = 43;

struct Operands {
  u16 first;  // among those of the stage
  u8 sources, targets;
  bool folds;

  static DEVICE Operands of(u64 word) { return {u16(word), u8(word >> 16), u8(word >> 24), bool(word >> 32)}; }
};

DEVICE bool is_slot(u64 operand) { return operand >> 63; }
DEVICE u32 sender_of(u64 operand) { return operand >> SENDER_SHIFT & 63; }
DEVICE u64 slot_of(u64 operand) { return operand % (1ull << SENDER_SHIFT); }

// One rank's memory of its launches. It is on the GPU, so that a graph's replays need nothing from the host.
struct SlotState {
  u64 launches;  // or FAILED
  u64 finished_blocks, failures;
};
// A launch that fails leaves the slots in no known state, so all later ones do nothing.
constexpr u64 FAILED = ~0ull;

struct SlotCall {
  u64 state;  // a SlotState
  u64 status, timeout_ns;
  u64 receipt, sequence;  // a word in host memory or 0, and what it gets when the launch is over
  u64 spilled_tensors, spilled_table;  // their addresses, if they do not fit in `words`
  u64 tiles;
  u64 reciprocal, scale;  // as in a Call
  u32 op, divisor, scales;
  u32 signature;  // a hash of the call
  u32 ranks, me;
  u32 table_start;  // in `words`
  u32 batches, stages;
  u32 tile_bytes;
  u32 buffer_bytes;  // the slots of one tile
  u32 padding;
  // Each peer's mailbox here, this rank's mailbox at each peer, the tensors' addresses, and the table.
  u64 words[INLINE_WORDS];

  DEVICE u64 inbox(u32 peer) const { return words[peer]; }
  DEVICE u64 outbox(u32 peer) const { return words[ranks + peer]; }
  DEVICE u64 table(u32 index) const { return spilled_table ? load<u64>(spilled_table + 8 * u64(index)) : words[table_start + index]; }

  DEVICE u64 tensor_of(u64 operand) const {
    const u32 number = operand >> NUMBER_SHIFT;
    const u64 start = spilled_tensors ? load<u64>(spilled_tensors + 8 * number) : words[2 * ranks + number];
    return start + operand % (1ull << NUMBER_SHIFT);
  }

  template <class Team, class Addresses>
  DEVICE Move<Addresses, Team> move(Addresses sources, Operands operands, u64 offset, u32 bytes, u32 width) const {
    return {sources, sources + operands.sources, operands.sources, operands.targets, offset, bytes, width,
            op, op == AVG, {divisor, reciprocal}, scales != 0, scale};
  }

  DEVICE Spin spin() const { return {status, timeout_ns, RANK_IS_LATE}; }
};
static_assert(sizeof(SlotCall) == 1408);

// The first warp has a thread for each peer, and moves no data.
DEVICE bool serves_peer(const SlotCall& call) { return thread_index() < call.ranks && thread_index() != call.me; }

// Returns false if the call was given up, or if the peer has made another. Only a graph's replay can have done that.
DEVICE bool exchange_headers(const SlotCall& call, u64 launch, u32 peer) {
  const u32 offset = launch % 2 * MAILBOX_STRIDE, number = launch + 1;
  if (block_index() == 0) store_release(call.outbox(peer) + offset, u64(number) << 32 | call.signature, true);
  Spin spin = call.spin();
  u64 header;
  ROLLED while ((header = load_acquire(call.inbox(peer) + offset, true)) >> 32 != number)
    if (!spin.goes_on(peer)) return false;
  return u32(header) == call.signature || give_up(call.status, RANK_DIFFERS, peer);
}

DEVICE void end_launch(const SlotCall& call, u64 launch, bool has_succeeded) {
  SlotState& state = *pointer<SlotState>(call.state);
  if (!has_succeeded) count_up(address_of(state.failures));
  if (!is_last_block(state.finished_blocks) || thread_index() != 0) return;
  state.launches = state.failures ? FAILED : launch + 1;
  if (call.receipt) store_release(call.receipt, call.sequence, true);
}
