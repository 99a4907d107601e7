// What the two kernels that move tensors through slots have in common: their parameter, and how a launch begins and ends.
// ext/core/src/exec/gpu/slots/abi.rs mirrors the layouts.
//
// Every rank makes the same launches in the same order. Each begins by sending a header to every peer, and writes no tensor
// before it has all of theirs. A header also shows that its rank has finished the launch before, so no launch needs a barrier
// at its end.
#pragma once
#include "barrier.cuh"
#include "move.cuh"

// A mailbox has a header for even launches, one for odd ones and a flag for each block, this far apart. Packets follow.
constexpr u32 MAILBOX_STRIDE = 64, MAILBOX_HEAD_BYTES = 8448;

// One rank's memory of its launches. It is on the GPU, so that a graph's replays need nothing from the host.
struct SlotState {
  u64 launches;  // or FAILED
  u64 finished;  // the blocks of this launch that have failed, above those that are done
};
// A launch that fails leaves the slots in no known state, so all later ones do nothing.
constexpr u64 FAILED = ~0ull;

struct SlotCall {
  u64 state;  // a SlotState
  u64 status, timeout_ns;
  u64 receipt, sequence;  // a word in host memory or 0, and what it gets when the launch is over
  u64 reciprocal, scale;  // as in a Call
  u32 op, divisor, scales;
  u32 signature;  // the round in which the processes agreed on the call
  u32 ranks, me;
  u32 buffer_bytes;  // the slots of one tile, or a set of packets
  // For packets.
  u32 sends, receives;
  u32 tile_shift;  // a block has two to the power of this many packs of each move
  // For tiles.
  u32 table_start;  // in `words`
  u32 batches, stages;
  u32 tile_bytes;
  u64 tiles;
  u64 spilled_tensors, spilled_table;  // their addresses, if they do not fit in `words`
  // Each peer's mailbox here and this rank's mailbox there, and then what the kernel says.
  u64 words[INLINE_WORDS];

  DEVICE u64 inbox(u32 peer) const { return words[2 * peer]; }
  DEVICE u64 outbox(u32 peer) const { return words[2 * peer + 1]; }
  DEVICE Spin spin() const { return {status, timeout_ns, RANK_IS_LATE}; }

  // A move that has yet to be given its addresses.
  template <class Team>
  DEVICE Move<const u64*, Team> arithmetic() const {
    return {nullptr, nullptr, 0, 0, 0, 0, 0, op, op == AVG, {divisor, reciprocal}, scales != 0, scale};
  }
};
static_assert(sizeof(SlotCall) == 1416);

// The first warp has a thread for each peer, and moves no data.
DEVICE bool serves_peer(const SlotCall& call) { return thread_index() < call.ranks && thread_index() != call.me; }

// Returns false if the call was given up, or if the peer has made another. Only a graph's replay can have done that.
DEVICE bool exchange_headers(const SlotCall& call, u64 launch, u32 peer) {
  const u32 offset = launch % 2 * MAILBOX_STRIDE, number = launch + 1;
  if (block_index() == 0) store_after_launches(call.outbox(peer) + offset, u64(number) << 32 | call.signature);
  Spin spin = call.spin();
  u64 header;
  ROLLED while ((header = load_acquire(call.inbox(peer) + offset, true)) >> 32 != number)
    if (!spin.goes_on(peer)) return false;
  return u32(header) == call.signature || give_up(call.status, RANK_DIFFERS, peer);
}

// Must follow a barrier of the block.
DEVICE void end_launch(const SlotCall& call, u64 launch, bool has_succeeded) {
  if (thread_index() != 0) return;
  SlotState& state = *pointer<SlotState>(call.state);
  u64 finished = u64(!has_succeeded) << 32 | 1;
  if (block_count() > 1) finished += count_up(address_of(state.finished), finished);
  if (u32(finished) < block_count()) return;
  state = {finished >> 32 ? FAILED : launch + 1, 0};
  if (call.receipt) store_release_local(call.receipt, call.sequence);
}
