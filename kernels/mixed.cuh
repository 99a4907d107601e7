// Folds narrow floats together with partial results that are kept in float32.
#pragma once
#include "elements.cuh"

constexpr u32 MIXED_A_THREAD = 8;

// Element by element, since a tensor may start anywhere. The network is far slower than even this.
template <class E, u32 THREADS, Op op>
DEVICE void fold_mixed_by(const Mixed& move, u32 first_of_block) {
  constexpr u32 EACH = MIXED_A_THREAD;
  using Bits = typename E::Bits;
  const u32 first = first_of_block + thread_index();
  float wide[EACH];
  UNROLL for (u32 i = 0; i < EACH; i++) wide[i] = E::identity(op);
  ROLLED for (u32 s = 0; s < move.source_count; s++)
    UNROLL for (u32 i = 0; i < EACH; i++) {
      const u64 at = first + i * THREADS < move.count ? first + i * THREADS : 0;
      Pack pack{};
      if (move.wide_sources >> s & 1) {
        wide[i] = E::template combine<op>(wide[i], float_of(load<u32>(move.sources[s] + at * sizeof(float))));
      } else {
        pack.set(0, load<Bits>(move.sources[s] + at * sizeof(Bits)));
        wide[i] = E::template combine<op>(wide[i], E::widen(pack, 0));
      }
    }

  UNROLL for (u32 i = 0; i < EACH; i++) {
    const u64 at = first + i * THREADS;
    if (at >= move.count) return;
    if (move.divisor) wide[i] /= float(move.divisor);
    if (move.scales) wide[i] *= move.scale;
    Pack pack{};
    E::narrow(pack, 0, wide[i], wide[i]);
    ROLLED for (u32 t = 0; t < move.target_count; t++) {
      if (move.wide_targets) store(move.targets[t] + at * sizeof(float), bits_of(wide[i]));
      else store(move.targets[t] + at * sizeof(Bits), pack.get<Bits>(0));
    }
  }
}

// A block of that many threads takes the elements from `first` on.
template <class E, u32 THREADS>
DEVICE void fold_mixed(const Mixed& move, u32 first) {
  if (move.op == PROD) fold_mixed_by<E, THREADS, PROD>(move, first);
  else fold_mixed_by<E, THREADS, SUM>(move, first);
}
