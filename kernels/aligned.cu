// The direct algorithm's usual case: one launch, a block a tile, and aligned addresses. It is a module of
// its own because it compiles in a fraction of the time. Compiled once for each ELEMENT.
#include "direct.cuh"

// The bytes of a thread's accumulators decide how many blocks fit on a multiprocessor, since a spill costs
// far more than occupancy gains. With fewer blocks, each thread loads more sources at once.
template <class E>
constexpr int accumulator_bytes = sizeof(typename E::Wide) * 16 / sizeof(typename E::Bits);
template <>
constexpr int accumulator_bytes<Bytes> = 0;
constexpr int BLOCKS = accumulator_bytes<ELEMENT> <= 16 ? 8 : accumulator_bytes<ELEMENT> <= 32 ? 5 : 4;
constexpr int BATCH = BLOCKS == 8 ? 2 : 4;

KERNEL(256, BLOCKS) aligned(BY_VALUE Call call) {
  move_aligned<ELEMENT, BATCH>(move_of(call, block_index()));
  hand_in(call);
}
