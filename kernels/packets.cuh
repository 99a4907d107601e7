// A packet is 4 bytes of data and a 4-byte flag in one 8-byte word, which cannot tear. So a reader that sees the flag has
// the data, with no fence on either side. A pack takes four packets, whose second two lie `gap` bytes after the first.
#pragma once
#include "elements.cuh"

DEVICE void send_pack(u64 address, u32 gap, u32 flag, const Pack& pack) {
  const u64 high = u64(flag) << 32;
  store_packets(address, high | pack.words[0], high | pack.words[1]);
  store_packets(address + gap, high | pack.words[2], high | pack.words[3]);
}

// Returns whether all four packets have that flag.
DEVICE bool receive_pack(u64 address, u32 gap, u32 flag, Pack& pack) {
  u64 words[4];
  load_packets(address, words[0], words[1]);
  load_packets(address + gap, words[2], words[3]);
  UNROLL for (int k = 0; k < 4; k++) pack.words[k] = u32(words[k]);
  return words[0] >> 32 == flag & words[1] >> 32 == flag & words[2] >> 32 == flag & words[3] >> 32 == flag;
}

// The first 16 of that many bytes, at any alignment. The rest of the pack is zeros.
DEVICE Pack read_bytes(u64 address, u32 bytes) {
  Pack pack;
  if (bytes >= 16 && address % 16 == 0) {
    load_vector(address, pack.words);
    return pack;
  }
  u64 low = 0, high = 0;
  ROLLED for (u32 k = bytes < 16 ? bytes : 16; k-- > 0;) {
    high = high << 8 | low >> 56;
    low = low << 8 | load<u8>(address + k);
  }
  pack.set(0, low);
  pack.set(1, high);
  return pack;
}

DEVICE void write_bytes(u64 address, u32 bytes, const Pack& pack) {
  if (bytes >= 16 && address % 16 == 0) return store_vector(address, pack.words);
  u64 low = pack.get<u64>(0), high = pack.get<u64>(1);
  ROLLED for (u32 k = 0; k < 16 && k < bytes; k++, high >>= 8) {
    store(address + k, u8(low));
    low = low >> 8 | high << 56;
  }
}
