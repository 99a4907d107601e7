// A short call between processes, as packets. Each rank sends its inputs to all that need them, itself too, without waiting for
// anything. Each then folds or copies what arrives. Compiled once for each ELEMENT.
//
// Its time is that of one warp's instructions, so the host has worked out all that it can. The table is the sends and then the
// receives. Packets lie in the mailboxes, where launches take two sets in turn, and a reader clears each.
constexpr unsigned CALL_WORDS = 48;
#include "packets.cuh"
#include "slot_call.cuh"

constexpr u32 FILLED = 1, BATCH = 4;
// So that each access of a warp is to adjacent bytes.
constexpr u32 GAP = 16 * WARP;

// One thread's pack of a move. In the table a move is its tensor's address, and then a word with its bytes, its first pack in
// the set, and a bit for each rank that it goes to or comes from.
struct Item {
  u64 tensor;
  u32 bytes;    // from there to the move's end
  u32 packets;  // the offset in a mailbox
  u32 peers;
};

// Shares the moves out among all warps but the first, 32 packs at a time. Stops once `carry` returns false.
template <class Carry>
DEVICE bool each_item(const SlotCall& call, u32 first_move, u32 moves, u32 set, Carry carry) {
  if (thread_index() < WARP) return true;
  ROLLED for (u32 item = thread_index() - WARP; item < moves << call.tile_shift; item += thread_count() - WARP) {
    const u32 at = 2 * (call.ranks + first_move + (item >> call.tile_shift));
    const u32 pack = (block_index() << call.tile_shift) + item % (1 << call.tile_shift);
    const u64 word = call.words[at + 1];
    const u32 bytes = u32(word) % (1 << 18), packets = set + 32 * ((u32(word) >> 18) + pack) - 16 * (pack % WARP);
    if (16 * pack < bytes && !carry(Item{call.words[at] + 16 * pack, bytes - 16 * pack, packets, u32(word >> 32)})) return false;
  }
  return true;
}

DEVICE bool send(const SlotCall& call, const Item item) {
  const Pack pack = read_bytes(item.tensor, item.bytes);
  ROLLED for (u32 peers = item.peers; peers; peers &= peers - 1) send_pack(call.outbox(lowest_bit(peers)) + item.packets, GAP, FILLED, pack);
  return true;
}

// Takes the packs of up to `batch` ranks from `first` on, which are all polled at once.
template <int batch>
DEVICE bool take(const SlotCall& call, u32 packets, u32 first, Pack (&in)[batch]) {
  const u32 last = call.ranks - 1;
  Spin spin = call.spin();
  ROLLED for (;;) {
    u32 missing = 0;
    UNROLL for (u32 s = 0; s < batch; s++)
      missing |= u32(!receive_pack(call.inbox(first + s < last ? first + s : last) + packets, GAP, FILLED, in[s])) << s;
    if (!missing) break;
    const u32 late = first + lowest_bit(missing);
    if (!spin.goes_on(late < last ? late : last)) return false;
  }
  UNROLL for (u32 s = 0; s < batch; s++)
    if (first + s <= last) send_pack(call.inbox(first + s) + packets, GAP, 0, {});
  return true;
}

template <class E, Op op, int lanes>
DEVICE void combine(typename E::Wide (&wide)[1][lanes], const Pack (&in)[BATCH], u32 count) {
  UNROLL for (u32 s = 0; s < BATCH; s++)
    if (s < count)
      UNROLL for (int i = 0; i < lanes; i++) wide[0][i] = E::template combine<op>(wide[0][i], E::widen(in[s], i));
}

// A fold has every rank as a source.
template <class E>
DEVICE bool receive(const SlotCall& call, const Item item) {
  Pack out[1];
  if constexpr (folds<E>) {
    constexpr int lanes = 16 / sizeof(typename E::Bits);
    typename E::Wide wide[1][lanes];
    UNROLL for (int i = 0; i < lanes; i++) wide[0][i] = E::identity(call.op);
    ROLLED for (u32 first = 0; first < call.ranks; first += BATCH) {
      Pack in[BATCH];
      if (!take(call, item.packets, first, in)) return false;
      if (call.op == SUM || call.op == AVG) combine<E, SUM>(wide, in, call.ranks - first);
      else if (call.op == PROD) combine<E, PROD>(wide, in, call.ranks - first);
      else if (call.op == MIN) combine<E, MIN>(wide, in, call.ranks - first);
      else combine<E, MAX>(wide, in, call.ranks - first);
    }
    finish_fold<E>(call.arithmetic<Block>(), wide, out);
  } else if (!take(call, item.packets, lowest_bit(item.peers), out)) {
    return false;
  }
  write_bytes(item.tensor, item.bytes, out[0]);
  return true;
}

KERNEL(544, 1) eager(BY_VALUE SlotCall call) {
  const u64 launch = begin_launch(call);
  bool goes_on = launch != FAILED;
  if (goes_on) {
    const u32 set = MAILBOX_HEAD_BYTES + launch % 2 * call.buffer_bytes;
    each_item(call, 0, call.sends, set, [&](Item item) { return send(call, item); });
    goes_on = block_sync_all(!serves_peer(call) || exchange_headers(call, launch, thread_index())) &&
              each_item(call, call.sends, call.receives, set, [&](Item item) { return receive<ELEMENT>(call, item); });
  }
  end_launch(call, launch + 1, block_sync_all(goes_on));
}
