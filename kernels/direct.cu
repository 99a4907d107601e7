// The direct algorithm: every element is read once from each source and written once to each target.
// Compiled once for each ELEMENT.
#include "meet.cuh"
#include "move.cuh"

DEVICE Move<Words> move_of(const Call& call, u64 tile) {
  const Words row = find_rows(call, 1, tile);
  const u64 offset = tile * call.tile_bytes, left = row[BYTES] - offset;
  return {row + PLACES, row + PLACES + call.first_target, call.sources, call.targets, offset,
          u32(left < call.tile_bytes ? left : call.tile_bytes), u32(row[DETAIL]),
          call.op, call.op == AVG, {call.divisor, call.reciprocal}};
}

// The bytes of a thread's accumulators decide how many blocks fit on a multiprocessor, since a spill costs
// far more than occupancy gains. With fewer blocks, each thread loads more sources at once.
template <class E>
constexpr int accumulator_bytes = sizeof(typename E::Wide) * 16 / sizeof(typename E::Bits);
template <>
constexpr int accumulator_bytes<Bytes> = 0;
constexpr int BLOCKS = accumulator_bytes<ELEMENT> <= 16 ? 8 : accumulator_bytes<ELEMENT> <= 32 ? 5 : 4;
constexpr int BATCH = BLOCKS == 8 ? 2 : 4;

// The usual case: one launch, a block a tile, and aligned addresses.
KERNEL(256, BLOCKS) direct_aligned(BY_VALUE Call call) {
  move_aligned<ELEMENT, BATCH>(move_of(call, block_index()));
  hand_in(call);
}

template <class E>
DEVICE void run(const Call& call) {
  if (!enter(call)) return;
  ROLLED for (u64 tile = block_index(); tile < call.tiles; tile += block_count()) {
    if constexpr (folds<E>) fold<E, 1, 4>(move_of(call, tile));
    else copy<1>(move_of(call, tile));
  }
  leave(call);
}

KERNEL(256, 4) direct(BY_VALUE Call call) { run<ELEMENT>(call); }
