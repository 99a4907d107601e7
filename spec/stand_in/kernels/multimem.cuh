// kernels/cuda/multimem.cuh for the CPU. The stand-in lists the GPUs' copies of an address, in the order in which its switch adds.
#pragma once
#include "elements.cuh"

template <class E>
constexpr u32 multimem_bytes = sizeof(typename E::Bits) < 4 ? 16 : sizeof(typename E::Bits);
template <>
constexpr u32 multimem_bytes<Float32> = 16;

DEVICE void fence_aliases() {}

// The list ends with a null pointer.
DEVICE u8** copies_of(u64 address, Access access, u32 bytes) { return reach<u8*>(address, access, bytes); }

template <class E>
DEVICE Pack multimem_fold(u64 address, u32 op) {
  constexpr int lanes = 16 / sizeof(typename E::Bits);
  // The instruction has no other op for floats.
  if (E::scalable || (op != MIN && op != MAX)) op = SUM;
  typename E::Wide wide[lanes];
  for (auto& lane : wide) lane = E::identity(op);
  for (u8** copy = copies_of(address, MULTICAST_READ, multimem_bytes<E>); *copy; copy++) {
    Pack pack{};
    __builtin_memcpy(&pack, *copy, multimem_bytes<E>);
    for (int i = 0; i < lanes; i++) {
      const auto next = E::widen(pack, i);
      wide[i] = op == MIN ? E::template combine<MIN>(wide[i], next) : op == MAX ? E::template combine<MAX>(wide[i], next) : wide[i] + next;
    }
  }
  Pack out;
  for (int i = 0; i < lanes; i += 2) E::narrow(out, i, wide[i], wide[i + 1]);
  return out;
}

template <u32 bytes>
DEVICE void multimem_store(u64 address, const Pack& pack) {
  for (u8** copy = copies_of(address, MULTICAST_WRITE, bytes); *copy; copy++) __builtin_memcpy(*copy, &pack, bytes);
}
