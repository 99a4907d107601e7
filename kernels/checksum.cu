// Hashes many tensors in one launch. Each block leaves the hash of its piece in a word, and the host combines those.
#include "abi.cuh"

constexpr u32 THREADS = 128, IN_FLIGHT = 8;

// A bijection for each position, so a change to one word always changes the sum. The constants are SplitMix64's.
DEVICE u64 mix(u64 word, u32 position) {
  word += (position + 1) * 0x9e3779b97f4a7c15;
  word = (word ^ word >> 30) * 0xbf58476d1ce4e5b9;
  word = (word ^ word >> 27) * 0x94d049bb133111eb;
  return word ^ word >> 31;
}

// Up to eight bytes at any address. Equal tensors must hash alike wherever they lie.
DEVICE u64 gather_word(u64 address, u32 bytes) {
  u64 word = 0;
  ROLLED for (u32 i = 0; i < bytes && i < 8; i++) word |= u64(load<u8>(address + i)) << 8 * i;
  return word;
}

KERNEL(THREADS, 8) checksum(BY_VALUE Extents all) {
  using Sums = u64[THREADS];
  SHARED(Sums, sums);
  const Extent& entry = entry_of_block(all);
  const u64 offset = (block_index() - entry.first_block) * HASHED_A_BLOCK, start = entry.address + offset;
  const u32 bytes = entry.bytes - offset < HASHED_A_BLOCK ? entry.bytes - offset : HASHED_A_BLOCK;
  const u32 whole_words = start % 8 == 0 ? bytes / 8 : 0;

  u64 sum = 0;
  u32 position = thread_index();
  ROLLED for (; position + (IN_FLIGHT - 1) * THREADS < whole_words; position += IN_FLIGHT * THREADS) {
    u64 words[IN_FLIGHT];
    UNROLL for (u32 i = 0; i < IN_FLIGHT; i++) words[i] = load<u64>(start + 8 * (position + i * THREADS));
    UNROLL for (u32 i = 0; i < IN_FLIGHT; i++) sum += mix(words[i], position + i * THREADS);
  }
  ROLLED for (; 8 * position < bytes; position += THREADS) {
    const u64 address = start + 8 * position;
    sum += mix(position < whole_words ? load<u64>(address) : gather_word(address, bytes - 8 * position), position);
  }

  sums[thread_index()] = sum;
  block_sync();
  if (thread_index() != 0) return;
  ROLLED for (u32 thread = 1; thread < THREADS; thread++) sum += sums[thread];
  store(all.hashes + 8 * block_index(), sum);
}
