// The direct algorithm's usual case: one launch, a block a tile, and aligned addresses. It is a module of
// its own because it compiles in a fraction of the time. Compiled once for each ELEMENT.
#include "direct.cuh"

// The bytes of a thread's accumulators decide how many blocks fit on a multiprocessor, since a spill costs
// far more than occupancy gains. With fewer blocks, each thread loads more sources at once.
constexpr int BLOCKS = accumulator_bytes<ELEMENT> <= 16 ? 8 : accumulator_bytes<ELEMENT> <= 32 ? 5 : 4;
constexpr int BATCH = BLOCKS == 8 ? 2 : 4;

// A small launch is over in a few cache misses, and each branch that it takes is one more: over 1 us in all.
// So one short sum or copy of whole packs gets code that runs straight through, with its table in the constant cache.
DEVICE bool is_brief(const Call& call) {
  return block_count() <= RECEIPTS & call.rows == 1 & !call.spilled & call.op == SUM & !call.scales &
         call.words[DETAIL] >= 16 & call.words[BYTES] % 16 == 0;
}

template <class E>
DEVICE void move_briefly(const Call& call) {
  const u32 pack = block_index() * thread_count() + thread_index(), packs = call.words[BYTES] / 16;
  const u64* places = call.words + PLACES;
  const Move<const u64*> move{places, places + call.first_target, call.sources, call.targets, 0, 16 * packs, 16, SUM};
  if (pack >= packs) return;
  if constexpr (folds<E>) fold_at<E, Spread<Pack>, 1, 4>(move, 0, pack, packs);
  else copy_at<Spread<Pack>, 1>(move, 0, pack, packs);
}

KERNEL(256, BLOCKS) aligned(BY_VALUE Call call) {
  if (is_brief(call)) {
    move_briefly<ELEMENT>(call);
    return hand_in_each(call);
  }
  move_aligned<ELEMENT, BATCH>(move_of(call, block_index()));
  hand_in(call);
}
