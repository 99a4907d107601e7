// A call between processes, in which every move is made of ordinary loads and stores. Compiled once for each ELEMENT.
#include "tiles.cuh"

struct OverLinks {
  static DEVICE void carry_piece(const SlotCall&, u32, const Move<const u64*, Warp>& move) { carry<ELEMENT>(move); }
};

TILE_KERNEL slots(BY_VALUE SlotCall call) { run_tiles<ELEMENT, OverLinks>(call); }
