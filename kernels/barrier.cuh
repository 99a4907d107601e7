// Waiting on flags, and the barriers between the launches of one call.
#pragma once
#include "abi.cuh"

// Tells the host why the call fails, and ends every spin. Returns false.
DEVICE bool give_up(u64 status, Fault fault, u32 peer) {
  store_release(status + FAULT_WORD, u64(fault) << 32 | peer, true);
  return false;
}

// For a launch between processes that has given up. The stream's later work may pass its unfinished results on, so that must not
// begin before the host has told the other processes.
DEVICE void await_host_hearing(u64 status) {
  ROLLED while (!load_acquire(status + HEARD_WORD, true)) {}
}

// One thread's wait.
struct Spin {
  u64 status, timeout_ns;
  Fault lateness = UNIT_IS_LATE;
  u64 start = 0;
  u32 polls = 0;
  bool peer_was_gone = false;

  // False if the call was given up, here or elsewhere.
  DEVICE bool goes_on(u32 peer) {
    if (++polls % 1024) return true;  // the status words are across PCIe
    if (load_acquire(status + FAULT_WORD, true)) return false;
    // A peer may have done its part just before it went, so the wait has gone on for one more round.
    if (peer_was_gone) return give_up(status, RANK_IS_GONE, peer);
    peer_was_gone = lateness == RANK_IS_LATE && load_acquire(status + GONE_WORD, true) >> peer & 1;
    // Between processes the host tells the time, so that a job which was paused has not waited.
    u64 now = load_acquire(status + TIME_WORD, true);
    if (!now) now = clock_ns();
    if (!start) start = now;
    return i64(now - start) <= i64(timeout_ns) || give_up(status, lateness, peer);
  }
};

// Spins until the flag reaches `count`. Returns false if the call was given up.
DEVICE bool await(const Call& call, u64 flag, i64 count, u32 peer) {
  Spin spin{call.status, call.timeout_ns};
  ROLLED while (i64(load_acquire(flag, call.units > 1)) < count)
    if (!spin.goes_on(peer)) return false;
  return true;
}

DEVICE bool arrive_and_wait(const Call& call, Barrier& barrier, u64 count, bool announce) {
  bool arrived = true;
  if (announce)
    ROLLED for (u32 peer = thread_index(); peer < barrier.units; peer += thread_count())
      if (peer != barrier.me) store_release(barrier.outbox[peer], count, true);
  ROLLED for (u32 peer = thread_index(); peer < barrier.units; peer += thread_count())
    if (peer != barrier.me) arrived &= await(call, address_of(barrier.inbox[peer]), count, peer);
  return block_sync_all(arrived);
}

// No block touches a peer's tensors before the peer's stream has reached this call.
DEVICE bool enter(const Call& call) {
  if (call.units == 1) return true;
  Barrier& barrier = *pointer<Barrier>(call.barrier);
  return arrive_and_wait(call, barrier, 2 * barrier.epoch + 1, block_index() == 0);
}

// True in the last block of the launch to get here. Each block releases its writes to that one, whose
// system-scope release then covers them all.
DEVICE bool is_last_block(Barrier& barrier) {
  block_sync();
  if (block_count() == 1) return true;
  if (block_sync_all(thread_index() != 0 || count_up(address_of(barrier.finished)) + 1 < block_count())) return false;
  if (thread_index() == 0) barrier.finished = 0;
  return true;
}

// A few blocks each write a receipt, which saves the count's round trip.
DEVICE void hand_in_each(const Call& call) {
  if (!call.receipt) return;
  block_sync();
  if (thread_index() == 0) store_release(call.receipt + 8 * block_index(), 1, true);
}

// Ends a launch that waits for no other.
DEVICE void hand_in(const Call& call) {
  if (block_count() <= RECEIPTS) return hand_in_each(call);
  if (call.receipt && is_last_block(*pointer<Barrier>(call.barrier)) && thread_index() == 0)
    store_release(call.receipt, 1, true);
}

// No launch ends while a peer still touches its tensors. The epoch advances here, so that a captured
// launch replays.
DEVICE void leave(const Call& call, bool has_barriers = true) {
  if (call.units == 1) return hand_in(call);
  Barrier& barrier = *pointer<Barrier>(call.barrier);
  if (!is_last_block(barrier) || (has_barriers && !arrive_and_wait(call, barrier, 2 * barrier.epoch + 2, true)) || thread_index() != 0) return;
  if (has_barriers) barrier.epoch++;
  if (call.receipt) store_release(call.receipt, 1, true);
}
