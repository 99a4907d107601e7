// All that is specific to AMD. It uses clang's builtins alone, so it needs no header or library of ROCm.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;

#ifdef __GFX9__
constexpr u32 WAVEFRONT = 64;
#else
constexpr u32 WAVEFRONT = 32;
#endif

#define DEVICE __attribute__((device, always_inline)) inline
#define SHARED(type, name) __attribute__((shared)) type name
// A multiprocessor spreads its wavefronts over four SIMDs.
#define KERNEL(threads, blocks) \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, threads), amdgpu_waves_per_eu(((threads) * (blocks) / WAVEFRONT + 3) / 4))) void
#define BY_VALUE const
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
// gfx942 converts float8, but in formats of its own, with another bias and no negative zero.
#define HAS_NARROW_FLOAT_INSTRUCTIONS 0

DEVICE u32 thread_count() { return __builtin_amdgcn_workgroup_size_x(); }

// The kernels' warps have 32 threads, so a wavefront of 64 holds two, and one that spins holds up the other. In message.cu the first
// warp waits for the peer, which waits for the second. There the second warp changes places with the third, which only copies.
DEVICE u32 thread_index() {
  const u32 index = __builtin_amdgcn_workitem_id_x();
#ifdef FIRST_WARPS_RUN_APART
  if (WAVEFRONT == 64 && thread_count() >= 96 && index >= 32 && index < 96) return index ^ 96;
#endif
  return index;
}

DEVICE u32 block_index() { return __builtin_amdgcn_workgroup_id_x(); }
// The first hidden argument, from version 5 of the code objects on.
DEVICE u32 block_count() { return *(const __attribute__((address_space(4))) u32*)__builtin_amdgcn_implicitarg_ptr(); }
DEVICE u32 index_in_warp() { return __builtin_amdgcn_workitem_id_x() % 32; }

// A release waits only for its own wavefront's stores, so each waits for its own before the barrier.
DEVICE void block_sync() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_waitcnt(0);
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

DEVICE bool block_sync_all(bool vote) {
  SHARED(u32, all);
  if (thread_index() == 0) all = 1;
  block_sync();
  if (!vote) __hip_atomic_store(&all, 0u, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP);
  block_sync();
  const bool outcome = all;
  block_sync();
  return outcome;
}

// Launches on one stream never overlap.
DEVICE void await_earlier_launch() {}

extern "C" {
// The host sets this after the load, if the GPU's clock does not run at 100 MHz.
__attribute__((constant, used)) u32 nanoseconds_a_tick = 10;
// For the tests' stand-in for the driver.
__attribute__((constant, used)) char module_name[] = "module " MODULE;
}

DEVICE u64 clock_ns() { return nanoseconds_a_tick * __builtin_readsteadycounter(); }

// An access that is known to be to global memory is faster than one through a generic pointer.
template <class T>
DEVICE auto global(u64 address) { return (__attribute__((address_space(1))) T*)address; }

// The kernels' own structures in device memory.
template <class T>
DEVICE T* pointer(u64 address) { return (T*)global<T>(address); }
DEVICE u64 address_of(const u64& word) { return u64(&word); }

// Tensor data.
template <class T>
DEVICE T load(u64 address) { return *pointer<const T>(address); }

template <class T>
DEVICE void store(u64 address, T value) { *pointer<T>(address) = value; }

using Vector = u32 __attribute__((ext_vector_type(4)));

DEVICE void unpack(Vector vector, u32 (&w)[4]) { w[0] = vector.x, w[1] = vector.y, w[2] = vector.z, w[3] = vector.w; }
DEVICE void load_vector(u64 address, u32 (&w)[4]) { unpack(*global<Vector>(address), w); }
DEVICE void store_vector(u64 address, const u32 (&w)[4]) { *global<Vector>(address) = Vector{w[0], w[1], w[2], w[3]}; }

// The same for data that is touched once.
DEVICE void load_streamed(u64 address, u32 (&w)[4]) { unpack(__builtin_nontemporal_load(global<Vector>(address)), w); }
DEVICE void store_streamed(u64 address, const u32 (&w)[4]) { __builtin_nontemporal_store(Vector{w[0], w[1], w[2], w[3]}, global<Vector>(address)); }

// Flags, which must lie in fine-grained memory. `system` widens the scope from this GPU to all of them and the host.
DEVICE u64 load_acquire(u64 address, bool system) {
  if (system) return __hip_atomic_load(global<u64>(address), __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_SYSTEM);
  return __hip_atomic_load(global<u64>(address), __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_AGENT);
}

DEVICE void store_release(u64 address, u64 value, bool system) {
  if (system) __hip_atomic_store(global<u64>(address), value, __ATOMIC_RELEASE, __HIP_MEMORY_SCOPE_SYSTEM);
  else __hip_atomic_store(global<u64>(address), value, __ATOMIC_RELEASE, __HIP_MEMORY_SCOPE_AGENT);
}

// Not every reader of this GPU's memory goes through its L2, so this takes the system's fence too.
DEVICE void store_release_local(u64 address, u64 value) { store_release(address, value, true); }

DEVICE u64 load_relaxed(u64 address) { return __hip_atomic_load(global<u64>(address), __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM); }
DEVICE void store_relaxed(u64 address, u64 value) { __hip_atomic_store(global<u64>(address), value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM); }

// A store that follows only the launches before this one, and so needs no fence.
DEVICE void store_after_launches(u64 address, u64 value) { store_relaxed(address, value); }

// Two packets. Each word is one access, in no order with anything else.
DEVICE void load_packets(u64 address, u64& one, u64& other) { one = load_relaxed(address), other = load_relaxed(address + 8); }
DEVICE void store_packets(u64 address, u64 one, u64 other) { store_relaxed(address, one), store_relaxed(address + 8, other); }

// For this GPU's own memory only. Returns the count before. gfx942 has several L2 caches, and the last block's release writes back
// only its own. So each block releases its writes to the system here.
DEVICE u64 count_up(u64 address, u64 amount = 1) {
  return __hip_atomic_fetch_add(global<u64>(address), amount, __ATOMIC_ACQ_REL, __HIP_MEMORY_SCOPE_SYSTEM);
}

DEVICE u32 lowest_bit(u32 bits) { return __builtin_ctz(bits); }
DEVICE u32 high_product(u32 a, u32 b) { return u64(a) * b >> 32; }
DEVICE u64 high_product(u64 a, u64 b) { return static_cast<unsigned __int128>(a) * b >> 64; }

DEVICE float float_of(u32 bits) { return __builtin_bit_cast(float, bits); }
DEVICE u32 bits_of(float value) { return __builtin_bit_cast(u32, value); }
DEVICE double double_of(u64 bits) { return __builtin_bit_cast(double, bits); }
DEVICE u64 bits_of(double value) { return __builtin_bit_cast(u64, value); }

// Their instructions order -0.0 below 0.0, and drop a NaN.
DEVICE float least(float a, float b) { return __builtin_fminf(a, b); }
DEVICE float greatest(float a, float b) { return __builtin_fmaxf(a, b); }
DEVICE double least(double a, double b) { return __builtin_fmin(a, b); }
DEVICE double greatest(double a, double b) { return __builtin_fmax(a, b); }

DEVICE float widen_f16(u16 bits) { return __builtin_bit_cast(_Float16, bits); }

DEVICE u16 narrow_f16(float value) {
  // Otherwise clang may fuse a product and this rounding into one instruction, which does not give the host's bits.
  asm("" : "+v"(value));
  return __builtin_bit_cast(u16, _Float16(value));
}
