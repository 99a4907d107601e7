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

// As many blocks on a multiprocessor as the accumulators leave registers for: a spill costs far more
// than the occupancy gains.
template <class E>
constexpr int resident_blocks() {
  if constexpr (!folds<E>) return 8;
  else return sizeof(typename E::Wide) * 16 / sizeof(typename E::Bits) > 32 ? 4 : E::floating ? 6 : 5;
}

// The usual case: one launch, a block a tile, and aligned addresses.
KERNEL(256, resident_blocks<ELEMENT>()) direct_aligned(BY_VALUE Call call) {
  move_aligned<ELEMENT>(move_of(call, block_index()));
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
