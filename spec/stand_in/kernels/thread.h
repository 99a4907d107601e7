// One GPU thread, which the stand-in runs as a coroutine. src/kernel/thread.rs is the other side.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;

enum Access : u32 { READ, WRITE, POLL, WRITE_FOR_OWN_GPU, MULTICAST_READ, MULTICAST_WRITE };

constexpr u32 SHARED_VARIABLES = 2, SHARED_VARIABLE_BYTES = 8192;

struct Thread {
  u32 index, count, block_index, block_count;
  u8 (*shared)[SHARED_VARIABLE_BYTES];
  const void* parameter;
  // Where the host keeps those bytes. A fault in the access never returns.
  void* (*reach)(Thread*, u64 address, u64 bytes, Access);
  // Whether every thread of the block has voted yes.
  bool (*barrier)(Thread*, bool vote);
  // Lets the other threads run, if this one keeps polling the address.
  void (*give_way)(Thread*, u64 address);
  // Addresses that stand for this block's barriers, its GPU's last launch and this launch. See sanitizer.h.
  u8 *barriers, *last_launch, *this_launch;
};

// Only one thread runs at a time.
static Thread* running_thread;
