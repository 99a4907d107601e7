// Rounds many float32 tensors to bfloat16, or widens them back, in one launch.
#include "elements.cuh"

constexpr u32 THREADS = 256, EACH = CONVERTED_A_BLOCK / THREADS;

// Element by element, since a tensor may start anywhere. Each thread has all its loads in flight at once.
template <class From, class To, class Convert>
DEVICE void convert_block(u64 source, u64 target, u64 first, u64 count, Convert convert) {
  From in[EACH];
  UNROLL for (u32 i = 0; i < EACH; i++)
    if (const u64 at = first + i * THREADS; at < count) in[i] = load<From>(source + at * sizeof(From));
  UNROLL for (u32 i = 0; i < EACH; i++)
    if (const u64 at = first + i * THREADS; at < count) store(target + at * sizeof(To), To(convert(in[i])));
}

KERNEL(THREADS, 8) convert(BY_VALUE Conversions all) {
  const Conversion& entry = entry_of_block(all);
  const u64 first = (block_index() - entry.first_block) * CONVERTED_A_BLOCK + thread_index();
  if (all.narrows) convert_block<float, u16>(entry.wide, entry.narrow, first, entry.count, [](float wide) { return narrow_bf16(wide); });
  else convert_block<u16, u32>(entry.narrow, entry.wide, first, entry.count, [](u32 narrow) { return narrow << 16; });
}
