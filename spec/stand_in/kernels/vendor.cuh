// kernels/cuda/vendor.cuh for the CPU. Every access to device memory asks the stand-in, which checks it.
#pragma once
#include "sanitizer.h"

#include <time.h>

#define DEVICE inline
#define SHARED(type, name) type& name = shared_variable<type, __COUNTER__>()
#define KERNEL(threads, blocks) static void
#define BY_VALUE const
#define UNROLL
#define ROLLED
#define HAS_NARROW_FLOAT_INSTRUCTIONS 0

// A GPU address is the host's with this bit set, so that the host faults on it.
constexpr u64 GPU_ADDRESS = 1ull << 50;

DEVICE u32 thread_index() { return running_thread->index; }
DEVICE u32 thread_count() { return running_thread->count; }
DEVICE u32 index_in_warp() { return running_thread->index % 32; }
DEVICE u32 block_index() { return running_thread->block_index; }
DEVICE u32 block_count() { return running_thread->block_count; }

template <class T, u32 number>
DEVICE T& shared_variable() {
  static_assert(number < SHARED_VARIABLES && sizeof(T) <= SHARED_VARIABLE_BYTES);
  return *reinterpret_cast<T*>(running_thread->shared[number]);
}

UNCHECKED static bool block_sync_all(bool vote) {
  Thread* self = running_thread;
  // A thread may reach the next barrier before another has left this one, so two addresses alternate.
  u8* barrier = self->barriers;
  self->barriers = reinterpret_cast<u8*>(u64(barrier) ^ 8);
  comes_before(barrier);
  void* fiber = leave_fiber();
  const bool all = self->barrier(self, vote);
  enter_fiber(fiber);
  running_thread = self;
  comes_after(barrier);
  return all;
}

DEVICE void block_sync() { block_sync_all(true); }

DEVICE void await_earlier_launch() {}

DEVICE u64 clock_ns() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000ull + now.tv_nsec;
}

template <class T>
DEVICE T* reach(u64 address, Access access, u64 bytes = sizeof(T)) {
  return static_cast<T*>(running_thread->reach(running_thread, address, bytes, access));
}

UNCHECKED static u64* polled(u64 address, u64 bytes) {
  Thread* self = running_thread;
  void* fiber = leave_fiber();
  self->give_way(self, address);
  enter_fiber(fiber);
  running_thread = self;
  return static_cast<u64*>(self->reach(self, address, bytes, POLL));
}

// Of such a structure, only the first word is checked.
template <class T>
DEVICE T* pointer(u64 address) { return reach<T>(address, READ, 4); }
DEVICE u64 address_of(const u64& word) { return u64(&word) | GPU_ADDRESS; }

template <class T>
DEVICE T load(u64 address) { return *reach<T>(address, READ); }

template <class T>
DEVICE void store(u64 address, T value) { *reach<T>(address, WRITE) = value; }

DEVICE void load_vector(u64 address, u32 (&words)[4]) {
  const u32* source = reach<u32>(address, READ, 16);
  for (int k = 0; k < 4; k++) words[k] = source[k];
}

DEVICE void store_vector(u64 address, const u32 (&words)[4]) {
  u32* target = reach<u32>(address, WRITE, 16);
  for (int k = 0; k < 4; k++) target[k] = words[k];
}

DEVICE void load_streamed(u64 address, u32 (&words)[4]) { load_vector(address, words); }
DEVICE void store_streamed(u64 address, const u32 (&words)[4]) { store_vector(address, words); }

DEVICE u64 load_acquire(u64 address, bool, const char* caller = __builtin_FUNCTION()) {
  const u64* flag = polled(address, 8);
  return is_weakened(caller) ? __atomic_load_n(flag, __ATOMIC_RELAXED) : __atomic_load_n(flag, __ATOMIC_ACQUIRE);
}

DEVICE void store_release(u64 address, u64 value, bool system, const char* caller = __builtin_FUNCTION()) {
  u64* flag = reach<u64>(address, system ? WRITE : WRITE_FOR_OWN_GPU);
  if (is_weakened(caller)) __atomic_store_n(flag, value, __ATOMIC_RELAXED);
  else __atomic_store_n(flag, value, __ATOMIC_RELEASE);
}

DEVICE void store_release_local(u64 address, u64 value, const char* caller = __builtin_FUNCTION()) { store_release(address, value, true, caller); }
DEVICE void store_after_launches(u64 address, u64 value, const char* caller = __builtin_FUNCTION()) { store_release(address, value, true, caller); }

DEVICE void load_packets(u64 address, u64& one, u64& other) {
  const u64* packets = polled(address, 16);
  one = __atomic_load_n(packets, __ATOMIC_RELAXED);
  other = __atomic_load_n(packets + 1, __ATOMIC_RELAXED);
}

DEVICE void store_packets(u64 address, u64 one, u64 other) {
  u64* packets = reach<u64>(address, WRITE, 16);
  __atomic_store_n(packets, one, __ATOMIC_RELAXED);
  __atomic_store_n(packets + 1, other, __ATOMIC_RELAXED);
}

// Inlined, g++ 12 turns `amount + count_up(address, amount)` into twice the old count.
[[gnu::noinline]] DEVICE u64 count_up(u64 address, u64 amount = 1, const char* caller = __builtin_FUNCTION()) {
  u64* count = reach<u64>(address, WRITE_FOR_OWN_GPU);
  return is_weakened(caller) ? __atomic_fetch_add(count, amount, __ATOMIC_RELAXED) : __atomic_fetch_add(count, amount, __ATOMIC_ACQ_REL);
}

DEVICE u32 lowest_bit(u32 bits) { return __builtin_ctz(bits); }
DEVICE u32 high_product(u32 a, u32 b) { return u64(a) * b >> 32; }
DEVICE u64 high_product(u64 a, u64 b) { return static_cast<unsigned __int128>(a) * b >> 64; }

DEVICE float float_of(u32 bits) { return __builtin_bit_cast(float, bits); }
DEVICE u32 bits_of(float value) { return __builtin_bit_cast(u32, value); }
DEVICE double double_of(u64 bits) { return __builtin_bit_cast(double, bits); }
DEVICE u64 bits_of(double value) { return __builtin_bit_cast(u64, value); }

// As on a GPU, these order -0.0 below 0.0, and drop a NaN.
template <class T>
DEVICE T least(T a, T b) { return b != b || a < b || (a == b && __builtin_signbit(a)) ? a : b; }
template <class T>
DEVICE T greatest(T a, T b) { return b != b || a > b || (a == b && !__builtin_signbit(a)) ? a : b; }

DEVICE float widen_f16(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
DEVICE u16 narrow_f16(float value) { return __builtin_bit_cast(u16, _Float16(value)); }
