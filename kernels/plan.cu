// Runs a plan without packets. Compiled once for each ELEMENT.
#include "lanes.cuh"

template <class E>
struct Plain {
  static constexpr bool has_packets = false;

  static DEVICE void begin(const Call&, const Pass&, u32) {}

  static DEVICE bool carry(Move<const u64*> move) {
    u32 low_bits = 16;
    ROLLED for (u32 i = 0; i < move.source_count + move.target_count; i++) low_bits |= u32(move.sources[i]);
    move.width = low_bits & -low_bits;
    if (move.source_count == 1) copy<4>(move);
    if constexpr (folds<E>)
      if (move.source_count > 1) fold<E, sizeof(typename E::Bits) == 1 ? 1 : 2, 2>(move);
    block_sync();
    return true;
  }
};

KERNEL(1024, 1) plan(BY_VALUE Call call) { run<Plain<ELEMENT>>(call); }
