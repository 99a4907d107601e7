// The direct algorithm: every element is read once from each source and written once to each target.
// Compiled once for each ELEMENT.
#include "meet.cuh"
#include "move.cuh"

// As many blocks on a multiprocessor as the accumulators leave registers for: a spill costs far more
// than the occupancy gains.
template <class E>
constexpr int resident_blocks() {
  if constexpr (!folds<E>) return 8;
  else if (sizeof(typename E::Wide) > sizeof(typename E::Bits) && !E::floating) return 4;
  else return sizeof(typename E::Bits) == 1 ? 4 : 6;
}

template <class E>
DEVICE void run(const Call& call) {
  if (!enter(call)) return;
  ROLLED for (u64 next = block_index(); next < call.tiles; next += block_count()) {
    u64 tile = next;
    const u64* row = find_rows(call, 1, tile);
    const u64 offset = tile * call.tile_bytes, left = row[BYTES] - offset;
    const Move move{row + PLACES, row + PLACES + call.first_target, call.sources, call.targets, offset,
                    u32(left < call.tile_bytes ? left : call.tile_bytes), u32(row[DETAIL]),
                    call.op, call.op == AVG, {call.divisor, call.reciprocal}};
    // One pack a thread keeps the blocks in flight close together in memory, which DRAM rewards by 5%.
    if constexpr (folds<E>) fold<E, 1, 4>(move);
    else copy<1>(move);
  }
  leave(call);
}

KERNEL(256, resident_blocks<ELEMENT>()) direct(BY_VALUE Call call) { run<ELEMENT>(call); }
