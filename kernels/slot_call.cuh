// What the kernels that move tensors through slots have in common: their parameter, and how a launch begins and ends.
// ext/core/src/exec/gpu/slots/abi.rs mirrors the layouts. Each kernel first defines CALL_WORDS, since a shorter parameter is
// launched sooner.
//
// Every rank launches the same collectives in the same order. Each begins by sending a header to every peer, and writes no tensor
// before it has all of theirs. A header also shows that its rank has finished the collective before, so none needs a barrier
// at its end.
#pragma once
#include "barrier.cuh"
#include "move.cuh"

// A mailbox has a header for even collectives, one for odd ones, a flag for each block and flags for each lane of messages, this
// far apart. Packets follow.
constexpr u32 MAILBOX_STRIDE = 64, MOST_LANES = 16;
constexpr u32 LANE_FLAGS_START = 8448, MAILBOX_HEAD_BYTES = LANE_FLAGS_START + MOST_LANES * MAILBOX_STRIDE;

// One rank's memory of its launches. It is on the GPU, so that a graph's replays need nothing from the host.
struct SlotState {
  u64 launches;  // of collectives, or FAILED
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
  u32 table_start;   // in `words`
  u32 buffer_bytes;  // the slots of one tile, or a set of packets
  // For packets.
  u32 sends, receives;
  u32 tile_shift;  // a block has two to the power of this many packs of each move
  // For messages.
  u32 legs;
  // For tiles.
  u32 spreads;  // whether the switch writes a result to every GPU
  u32 batches, stages;
  u32 tile_bytes;
  u64 tiles;
  u64 spilled_tensors, spilled_table;  // their addresses, if they do not fit in `words`
  // Each peer's mailbox here and this rank's mailbox there, and then what the kernel says.
  u64 words[CALL_WORDS];

  DEVICE u64 inbox(u32 peer) const { return words[2 * peer]; }
  DEVICE u64 outbox(u32 peer) const { return words[2 * peer + 1]; }
  DEVICE Spin spin() const { return {status, timeout_ns, RANK_IS_LATE}; }

  // A move that has yet to be given its addresses.
  template <class Team>
  DEVICE Move<const u64*, Team> arithmetic() const {
    return {nullptr, nullptr, 0, 0, 0, 0, 0, op, op == AVG, {divisor, reciprocal}, scales != 0, scale};
  }
};
static_assert(sizeof(SlotCall) == 144 + 8 * CALL_WORDS);

// Must come before any access to memory. Returns the state's count of launches.
DEVICE u64 begin_launch(const SlotCall& call) {
  await_earlier_launch();
  return pointer<SlotState>(call.state)->launches;
}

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

// Must follow a barrier of the block. `launches` is the state's new count.
DEVICE void end_launch(const SlotCall& call, u64 launches, bool has_succeeded) {
  if (thread_index() != 0) return;
  SlotState& state = *pointer<SlotState>(call.state);
  u64 finished = u64(!has_succeeded) << 32 | 1;
  if (block_count() > 1) finished += count_up(address_of(state.finished), finished);
  if (u32(finished) < block_count()) return;
  state = {finished >> 32 ? FAILED : launches, 0};
  if (finished >> 32) await_host_hearing(call.status);
  if (call.receipt) store_release_local(call.receipt, call.sequence);
}
