// Tells ThreadSanitizer that each GPU thread is a thread of its own, and what orders them besides the kernels' flags: a
// block's barriers, and the order of one GPU's launches. Nothing else orders two GPUs.
#pragma once
#include "thread.h"

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#include <stdlib.h>
#include <string.h>

#define UNCHECKED __attribute__((no_sanitize_thread, noinline))
constexpr bool IS_SANITIZED = true;
static void* host_fiber;

UNCHECKED static void enter_fiber(void* fiber) {
  host_fiber = __tsan_get_current_fiber();
  __tsan_switch_to_fiber(fiber, __tsan_switch_to_fiber_no_sync);
}

UNCHECKED static void* leave_fiber() {
  void* fiber = __tsan_get_current_fiber();
  __tsan_switch_to_fiber(host_fiber, __tsan_switch_to_fiber_no_sync);
  return fiber;
}

UNCHECKED static void* new_fiber() { return __tsan_create_fiber(0); }
UNCHECKED static void destroy_fiber(void* fiber) { __tsan_destroy_fiber(fiber); }
UNCHECKED static void comes_after(u8* event) { __tsan_acquire(event); }
UNCHECKED static void comes_before(u8* event) { __tsan_release(event); }

// STAND_IN_WEAKEN names a function of the kernels, whose atomics then order nothing. The check must fail on that.
UNCHECKED static bool is_weakened(const char* function) {
  const char* weakened = getenv("STAND_IN_WEAKEN");
  return weakened && strncmp(weakened, function, strcspn(function, "<")) == 0;
}
#else
#define UNCHECKED inline
constexpr bool IS_SANITIZED = false;

inline void enter_fiber(void*) {}
inline void* leave_fiber() { return nullptr; }
inline void* new_fiber() { return nullptr; }
inline void destroy_fiber(void*) {}
inline void comes_after(u8*) {}
inline void comes_before(u8*) {}
inline bool is_weakened(const char*) { return false; }
#endif
