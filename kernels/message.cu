// One short message out, one in, or both, in a single block. It takes the place of two copies and three stream operations.
#include "move.cuh"

DEVICE void carry(const Leg& leg) {
  const u64 addresses[2] = {leg.source, leg.target};
  const u32 low_bits = u32(leg.source | leg.target) | 16;
  copy<4>(Move<const u64*>{addresses, addresses + 1, 1, 1, 0, u32(leg.bytes), low_bits & -low_bits});
  block_sync();
}

KERNEL(1024, 1) message(BY_VALUE Messages call) {
  const u32 thread = thread_index();
  if (call.outgoing.number) {
    carry(call.outgoing);
    if (thread == 0) store_release(call.outgoing.filled, call.outgoing.number, true);
  }
  if (call.incoming.number) {
    // Another warp waits, so that the release above does not hold it up. The watchdog sets the flag if the sender never does.
    if (thread == WARP) ROLLED while (load_acquire(call.incoming.filled, true) < call.incoming.number) {}
    block_sync();
    carry(call.incoming);
  }
  if (thread != 0) return;
  if (call.incoming.number) store_release_local(call.taken, call.incoming.number);
  store_release_local(call.receipt, call.sequence);
}
