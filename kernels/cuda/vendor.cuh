// All that is specific to NVIDIA: memory ordering, clocks, thread indices and conversion instructions.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;

#define DEVICE __device__ __forceinline__
#define SHARED(type, name) __shared__ type name
#define KERNEL(threads, blocks) extern "C" __global__ __launch_bounds__(threads, blocks) void
#define BY_VALUE const __grid_constant__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define HAS_NARROW_FLOAT_INSTRUCTIONS (__CUDA_ARCH__ >= 900)

DEVICE u32 thread_index() { return threadIdx.x; }
DEVICE u32 thread_count() { return blockDim.x; }
DEVICE u32 block_index() { return blockIdx.x; }
DEVICE u32 block_count() { return gridDim.x; }
DEVICE void block_sync() { __syncthreads(); }
DEVICE bool block_sync_all(bool vote) { return __syncthreads_and(vote); }

DEVICE u32 index_in_warp() {
  u32 index;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(index));
  return index;
}

// From compute capability 9.0 on, a launch may be started while the one before it is ending. This waits until that one is over.
DEVICE void await_earlier_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE u64 clock_ns() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// The kernels' own structures in device memory.
template <class T>
DEVICE T* pointer(u64 address) { return reinterpret_cast<T*>(address); }
DEVICE u64 address_of(const u64& word) { return u64(&word); }

// Tensor data. These loads are coherent ones: a peer may have written the data during this launch.
template <class T>
DEVICE T load(u64 address) {
  return *static_cast<const T*>(__cvta_global_to_generic(address));
}

template <class T>
DEVICE void store(u64 address, T value) {
  *static_cast<T*>(__cvta_global_to_generic(address)) = value;
}

// Each vector is touched once, so it is kept out of L1, where it would evict the table. The
// no_allocate hint would do that too, but costs 2% at large sizes on an H200.
DEVICE void load_vector(u64 address, u32 (&w)[4]) {
  asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "l"(address));
}

DEVICE void store_vector(u64 address, const u32 (&w)[4]) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));
}

// The same for data that is touched once beside slots, which should stay in L2. These lines are the first to leave it.
DEVICE void load_streamed(u64 address, u32 (&w)[4]) {
  asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "l"(address));
}

DEVICE void store_streamed(u64 address, const u32 (&w)[4]) {
  asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));
}

// Flags. `system` widens the scope from this GPU to all of them and the host.
DEVICE u64 load_acquire(u64 address, bool system) {
  u64 value;
  if (system) asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  else asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

DEVICE void store_release(u64 address, u64 value, bool system) {
  if (system) asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
  else asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

// Says that this block is done with some memory, and has written only its own GPU's. Every reader finds that through
// this GPU's L2, so this GPU's fence is enough. The system's takes a microsecond more.
DEVICE void store_release_local(u64 address, u64 value) {
  asm volatile("fence.acq_rel.gpu; st.relaxed.sys.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

// A store that follows only the launches before this one, and so needs no fence.
DEVICE void store_after_launches(u64 address, u64 value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

// Two packets. Each word is one access, in no order with anything else.
DEVICE void load_packets(u64 address, u64& one, u64& other) {
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];" : "=l"(one), "=l"(other) : "l"(address) : "memory");
}

DEVICE void store_packets(u64 address, u64 one, u64 other) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(address), "l"(one), "l"(other) : "memory");
}

// For this GPU's own memory only: PCIe may not carry atomics. Returns the count before.
DEVICE u64 count_up(u64 address, u64 amount = 1) {
  u64 before;
  asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], %2;" : "=l"(before) : "l"(address), "l"(amount) : "memory");
  return before;
}

DEVICE u32 lowest_bit(u32 bits) { return __ffs(bits) - 1; }
DEVICE u32 high_product(u32 a, u32 b) { return __umulhi(a, b); }
DEVICE u64 high_product(u64 a, u64 b) { return __umul64hi(a, b); }

DEVICE float float_of(u32 bits) { return __uint_as_float(bits); }
DEVICE u32 bits_of(float value) { return __float_as_uint(value); }
DEVICE double double_of(u64 bits) { return __longlong_as_double(bits); }
DEVICE u64 bits_of(double value) { return __double_as_longlong(value); }

// These order -0.0 below 0.0, and drop a NaN.
DEVICE float least(float a, float b) { return fminf(a, b); }
DEVICE float greatest(float a, float b) { return fmaxf(a, b); }
DEVICE double least(double a, double b) { return fmin(a, b); }
DEVICE double greatest(double a, double b) { return fmax(a, b); }

DEVICE float widen_f16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

DEVICE u16 narrow_f16(float value) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

#if HAS_NARROW_FLOAT_INSTRUCTIONS
DEVICE u32 narrow_bf16_pair(float low, float high) {
  u32 bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

DEVICE u32 e4m3_pair_as_f16(u16 bits) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(bits));
  return halves;
}

DEVICE u32 narrow_e4m3_pair(float low, float high) {
  u16 bits;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(high), "f"(low));
  return bits;
}

DEVICE u32 narrow_e5m2_pair(float low, float high) {
  u16 bits;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(high), "f"(low));
  return bits;
}
#endif
