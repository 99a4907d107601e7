// Waiting on flags, and the barriers between the launches of one call.
#pragma once
#include "abi.cuh"

// One thread's wait.
struct Spin {
  u64 status, timeout_ns;
  u64 start = 0;
  u32 polls = 0;

  // False if the call was given up, here or elsewhere. A timeout leaves `peer + 1` in the status word.
  DEVICE bool goes_on(u32 peer) {
    if (++polls % 1024) return true;  // the status word is across PCIe
    if (load_acquire(status, true)) return false;
    // Between processes the host tells the time in the next word, so that a job which was paused has not waited.
    u64 now = load_acquire(status + 8, true);
    if (!now) now = clock_ns();
    if (!start) start = now;
    if (i64(now - start) <= i64(timeout_ns)) return true;
    store_release(status, peer + 1, true);
    return false;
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
