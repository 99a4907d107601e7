// Folds narrow floats together with partial results that are kept in float32. Compiled once for each such ELEMENT.
#include "elements.cuh"

constexpr u32 THREADS = 256, EACH = MIXED_A_BLOCK / THREADS;

// Element by element, since a tensor may start anywhere. The network is far slower than even this.
template <class E, Op op>
DEVICE void fold_mixed(const Mixed& move) {
  using Bits = typename E::Bits;
  const u32 first = block_index() * MIXED_A_BLOCK + thread_index();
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

KERNEL(THREADS, 4) mixed(BY_VALUE Mixed move) {
  if (move.op == PROD) fold_mixed<ELEMENT, PROD>(move);
  else fold_mixed<ELEMENT, SUM>(move);
}
