// A call through an NVSwitch. Compiled once for each ELEMENT that the switch can fold, and for Bytes.
//
// The first stage copies from the tensors to this GPU's slots, and the third copies back. A move of the second goes from one slot to
// another. If it folds, its source is a multicast address, and if the call spreads, its target is one.
#include "tiles.cuh"
#include <multimem.cuh>

constexpr u32 SWITCH_STAGE = 1, SWITCH_DEPTH = 4;

template <class E>
struct ThroughSwitch {
  using Piece = Move<const u64*, Warp>;
  static constexpr u32 BYTES = multimem_bytes<E>;

  static DEVICE Pack read(u64 address, u32 op) {
    if constexpr (folds<E>) return multimem_fold<E>(address, op);
    else return Spread<Pack>::read(address, 0, 1);
  }

  static DEVICE void write(u64 address, const Pack& pack, bool spreads) {
    if (spreads) multimem_store<BYTES>(address, pack);
    else if constexpr (BYTES == 16) store_vector(address, pack.words);
    else store(address, pack.get<typename E::Bits>(0));
  }

  // The switch can neither divide nor scale.
  static DEVICE Pack finish(const Piece& move, const Pack& sum) {
    if constexpr (folds<E>) {
      if (E::scalable && (move.divides || move.scales)) {
        constexpr int lanes = 16 / sizeof(typename E::Bits);
        typename E::Wide wide[1][lanes];
        Pack out[1];
        UNROLL for (int i = 0; i < lanes; i++) wide[0][i] = E::widen(sum, i);
        finish_fold<E>(move, wide, out);
        return out[0];
      }
    }
    return sum;
  }

  // A slot is whole packs, so the last access may take in bytes that nobody reads.
  static DEVICE void cross_switch(const Piece& move, bool spreads) {
    const u64 source = move.sources[0] + move.offset, target = move.targets[0] + move.offset;
    fence_aliases();
    ROLLED for (u32 first = BYTES * Warp::index(); first < move.bytes; first += BYTES * WARP * SWITCH_DEPTH) {
      Pack packs[SWITCH_DEPTH]{};
      UNROLL for (u32 d = 0; d < SWITCH_DEPTH; d++)
        if (const u32 at = first + d * BYTES * WARP; at < move.bytes) packs[d] = read(source + at, move.op);
      UNROLL for (u32 d = 0; d < SWITCH_DEPTH; d++)
        if (const u32 at = first + d * BYTES * WARP; at < move.bytes) write(target + at, finish(move, packs[d]), spreads);
    }
    fence_aliases();
  }

  static DEVICE void carry_piece(const SlotCall& call, u32 stage, const Piece& move) {
    if (stage == SWITCH_STAGE) cross_switch(move, call.spreads);
    else carry<Bytes>(move);
  }
};

TILE_KERNEL multicast(BY_VALUE SlotCall call) { run_tiles<Bytes, ThroughSwitch<ELEMENT>>(call); }
