// Accesses to a multicast address, which stands for the same bytes on every GPU of a team. They take compute capability 9.0.
#pragma once
#include "../elements.cuh"

// What one access covers. Integers and float64 have no vector form.
template <class E>
constexpr u32 multimem_bytes = sizeof(typename E::Bits) < 4 ? 16 : sizeof(typename E::Bits);
template <>
constexpr u32 multimem_bytes<Float32> = 16;

// Flags order the accesses to one address. This extends their order to another address of the same memory.
DEVICE void fence_aliases() { asm volatile("fence.proxy.alias;" ::: "memory"); }

#define MULTIMEM_LOAD "multimem.ld_reduce.relaxed.sys.global."

#define FOLD_VECTOR(type) \
  asm volatile(MULTIMEM_LOAD type " {%0, %1, %2, %3}, [%4];" : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "l"(address) : "memory")
#define FOLD_32(type) asm volatile(MULTIMEM_LOAD type " %0, [%1];" : "=r"(w[0]) : "l"(address) : "memory")
#define FOLD_64(type) asm volatile("{ .reg .b64 both; " MULTIMEM_LOAD type " both, [%2]; mov.b64 {%0, %1}, both; }" : "=r"(w[0]), "=r"(w[1]) : "l"(address) : "memory")
#define FOLD_INTEGER(fold, sum, order) \
  if (op == MIN) fold("min." order);   \
  else if (op == MAX) fold("max." order); \
  else fold("add." sum)

// Folds all GPUs' copies, in an order that the switch chooses. Floats are only added, the narrow ones in float32.
template <class E>
DEVICE Pack multimem_fold(u64 address, u32 op);

#define MULTIMEM_FOLD(E, fold)                          \
  template <>                                           \
  DEVICE Pack multimem_fold<E>(u64 address, u32 op) {   \
    Pack pack{};                                        \
    u32(&w)[4] = pack.words;                            \
    fold;                                               \
    return pack;                                        \
  }

MULTIMEM_FOLD(Float64, FOLD_64("add.f64"))
MULTIMEM_FOLD(Float32, FOLD_VECTOR("add.v4.f32"))
MULTIMEM_FOLD(Float16, FOLD_VECTOR("add.acc::f32.v4.f16x2"))
MULTIMEM_FOLD(BFloat16, FOLD_VECTOR("add.acc::f32.v4.bf16x2"))
MULTIMEM_FOLD(Int64, FOLD_INTEGER(FOLD_64, "u64", "s64"))
MULTIMEM_FOLD(UInt64, FOLD_INTEGER(FOLD_64, "u64", "u64"))
MULTIMEM_FOLD(Int32, FOLD_INTEGER(FOLD_32, "u32", "s32"))
MULTIMEM_FOLD(UInt32, FOLD_INTEGER(FOLD_32, "u32", "u32"))

// Writes the first bytes of a pack to every GPU's copy.
template <u32 bytes>
DEVICE void multimem_store(u64 address, const Pack& pack) {
  const u32(&w)[4] = pack.words;
  if constexpr (bytes == 16)
    asm volatile("multimem.st.relaxed.sys.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]) : "memory");
  else if constexpr (bytes == 8) asm volatile("multimem.st.relaxed.sys.global.b64 [%0], %1;" ::"l"(address), "l"(pack.get<u64>(0)) : "memory");
  else asm volatile("multimem.st.relaxed.sys.global.b32 [%0], %1;" ::"l"(address), "r"(w[0]) : "memory");
}
