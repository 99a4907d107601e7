// Maps each element of one tensor, before or after a reduction that needs NCCL's arithmetic. It has every dtype, so that no
// call waits for it to load.
#include "packets.cuh"

constexpr u32 THREADS = 256, EACH = TRANSFORMED_A_BLOCK / 16 / THREADS;

// Keys are unsigned integers in the order of their floats. A NaN's is the one that loses, and that comes back as a NaN.
template <class E>
DEVICE Pack keys_of(const Pack& in, bool is_for_max) {
  using Bits = typename E::Bits;
  constexpr Bits ALL = Bits(~Bits(0)), SIGN = ALL ^ ALL >> 1;
  Pack out;
  UNROLL for (int i = 0; i < 16 / sizeof(Bits); i++) {
    const Bits bits = in.get<Bits>(i);
    const auto value = E::widen(in, i);
    out.set(i, Bits(value != value ? (is_for_max ? 0 : ALL) : bits & SIGN ? ~bits : bits | SIGN));
  }
  return out;
}

template <class Bits>
DEVICE Pack floats_of(const Pack& keys) {
  constexpr Bits ALL = Bits(~Bits(0)), SIGN = ALL ^ ALL >> 1;
  Pack out;
  UNROLL for (int i = 0; i < 16 / sizeof(Bits); i++) {
    const Bits key = keys.get<Bits>(i);
    out.set(i, Bits(key & SIGN ? key ^ SIGN : ~key));
  }
  return out;
}

template <class E, class Map>
DEVICE Pack map_values(const Pack& in, Map map) {
  Pack out;
  UNROLL for (int i = 0; i < 16 / sizeof(typename E::Bits); i += 2) E::narrow(out, i, map(E::widen(in, i)), map(E::widen(in, i + 1)));
  return out;
}

template <class E>
DEVICE Pack mapped(const Transform& call, const Pack& in, const Pack& factor) {
  using Wide = typename E::Wide;
  if (call.kind == MULTIPLY) return map_values<E>(in, [&](Wide value) { return E::template combine<PROD>(value, E::widen(factor, 0)); });
  if constexpr (E::scalable) return call.kind == FROM_KEYS ? floats_of<typename E::Bits>(in) : keys_of<E>(in, call.kind == TO_KEYS_FOR_MAX);
  else return map_values<E>(in, [&](Wide value) { return E::mean(value, {call.divisor, call.reciprocal}); });
}

KERNEL(THREADS, 4) transform(BY_VALUE Transform call) {
  Pack factor{};
  if (call.factor_bytes) factor = read_bytes(call.factor, call.factor_bytes);
  else factor.set(0, call.factor);

  ROLLED for (u32 turn = 0; turn < EACH; turn++) {
    const u64 at = u64(block_index()) * TRANSFORMED_A_BLOCK + 16 * (turn * THREADS + thread_index());
    if (at >= call.bytes) return;
    const u32 bytes = call.bytes - at < 16 ? u32(call.bytes - at) : 16;
    Pack pack = read_bytes(call.source + at, bytes);
    Elements::visit(call.element, [&](auto element) { pack = mapped<decltype(element)>(call, pack, factor); });
    write_bytes(call.target + at, bytes, pack);
  }
}
