// A short call between processes, as packets. Each rank sends its inputs to all that need them, itself too, without waiting for
// anything. Each then folds or copies what arrives. Compiled once for each ELEMENT.
//
// The table has one batch, and each block has one tile. Launches take two sets of slots in turn, and a reader clears each packet.
#include "packets.cuh"
#include "slot_call.cuh"

constexpr u32 FILLED = 1;

// The addresses of one pack, from some operand of a move on.
struct PackAddresses {
  const SlotCall& call;
  u32 first;   // in the table
  u32 offset;  // in a tensor
  u32 set;     // the offset of this launch's slots

  DEVICE u64 operator[](u32 index) const {
    const u64 operand = call.table(first + index);
    return is_slot(operand) ? slot_of(operand) + set + 2 * offset : call.tensor_of(operand) + offset;
  }
  DEVICE PackAddresses operator+(u32 count) const { return {call, first + count, offset, set}; }
};

using PackMove = Move<PackAddresses>;

// From packets that have arrived to a tensor. A move is one pack, and its bytes stand for the count of packs.
struct Unpacked {
  static DEVICE Pack read(u64 address, u32, u32) {
    Pack pack;
    receive_pack(address, FILLED, pack);
    return pack;
  }

  static DEVICE void write(u64 address, u32, u32 bytes, const Pack& pack) { write_bytes(address, bytes, pack); }
};

// Shares the packs of a stage's moves out among all threads but the first warp. Stops once `carry` returns false.
template <class Carry>
DEVICE bool each_pack(const SlotCall& call, u32 stage, u32 set, Carry carry) {
  if (thread_index() < WARP) return true;
  const u64 list = call.table(1 + stage);
  const u32 first = u32(list), moves = list >> 32, packs = call.tile_bytes / 16;
  ROLLED for (u32 item = thread_index() - WARP; item < moves * packs; item += thread_count() - WARP) {
    const u32 at = first + item / packs * MOVE_WORDS, offset = block_index() * call.tile_bytes + item % packs * 16;
    const u32 bytes = call.table(at);
    if (offset >= bytes) continue;
    const Operands operands = Operands::of(call.table(at + 1));
    const PackAddresses sources{call, first + moves * MOVE_WORDS + operands.first, offset, set};
    if (!carry(call.move<Block>(sources, operands, 0, bytes - offset, 16))) return false;
  }
  return true;
}

DEVICE bool send(const PackMove& move) {
  const Pack pack = read_bytes(move.sources[0], move.bytes);
  ROLLED for (u32 t = 0; t < move.target_count; t++) send_pack(move.targets[t], FILLED, pack);
  return true;
}

// Polls four sources at a time.
DEVICE bool await_packets(const SlotCall& call, const PackMove& move) {
  Spin spin = call.spin();
  ROLLED for (u32 done = 0; done < move.source_count;) {
    u32 missing = move.source_count;
    Pack pack;
    UNROLL for (u32 s = 4; s-- > 0;)
      if (done + s < move.source_count && !receive_pack(move.sources[done + s], FILLED, pack)) missing = done + s;
    if (missing == move.source_count) done += 4;
    else if (!spin.goes_on(sender_of(call.table(move.sources.first + missing)))) return false;
  }
  return true;
}

template <class E>
DEVICE bool receive(const SlotCall& call, const PackMove& move) {
  if (!await_packets(call, move)) return false;
  if constexpr (folds<E>) fold_at<E, Unpacked, 1, 4>(move, 0, 0, move.bytes);
  else copy_at<Unpacked, 1>(move, 0, 0, move.bytes);
  ROLLED for (u32 s = 0; s < move.source_count; s++) send_pack(move.sources[s], 0, {});
  return true;
}

KERNEL(544, 1) eager(BY_VALUE SlotCall call) {
  const u64 launch = pointer<SlotState>(call.state)->launches;
  if (launch == FAILED) return end_launch(call, launch, false);
  const u32 set = launch % 2 * PACKET_SET_BYTES;
  each_pack(call, 0, set, [](const PackMove& move) { return send(move); });
  const bool is_agreed = block_sync_all(!serves_peer(call) || exchange_headers(call, launch, thread_index()));
  end_launch(call, launch, is_agreed && each_pack(call, 1, set, [&](const PackMove& move) { return receive<ELEMENT>(call, move); }));
}
