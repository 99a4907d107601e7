// The direct algorithm at any alignment, and across several GPUs. Compiled once for each ELEMENT.
#include "direct.cuh"

template <class E>
DEVICE void run(const Call& call) {
  if (!enter(call)) return;
  ROLLED for (u64 tile = block_index(); tile < call.tiles; tile += block_count()) {
    if constexpr (folds<E>) fold<E, 1, 4>(move_of(call, tile));
    else if (call.tile_bytes > 16 * thread_count()) copy<4>(move_of(call, tile));
    else copy<1>(move_of(call, tile));
  }
  leave(call);
}

KERNEL(1024, 1) direct(BY_VALUE Call call) { run<ELEMENT>(call); }
