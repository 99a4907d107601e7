// What the host hands a kernel. ext/core/src/exec/gpu/abi.rs mirrors this file, and both assert the sizes.
#pragma once
#include <vendor.cuh>  // the include path chooses the processor

enum Op : u32 { SUM, PROD, MIN, MAX, AVG };

constexpr u32 MAX_RANKS = 64, WARP = 32;
constexpr u32 INLINE_WORDS = 160;  // holds any one move
constexpr u32 RECEIPTS = 16;  // the most blocks that each write their own; 64 is slower than counting
constexpr u32 SPILL_WORDS = 496;
constexpr u32 CONVERSIONS = 124, CONVERTED_A_BLOCK = 2048;
constexpr u32 EXTENTS = 160, HASHED_A_BLOCK = 256 << 10;
constexpr u32 MIXED_A_BLOCK = 2048;
constexpr u32 TRANSFORMED_A_BLOCK = 16 << 10;

// The status words in host memory, by their offsets: a Fault above a peer's number, the time, a bit for each rank
// that has gone, and whether the host has acted on the fault.
constexpr u32 FAULT_WORD = 0, TIME_WORD = 8, GONE_WORD = 16, HEARD_WORD = 24;
enum Fault : u32 { UNIT_IS_LATE = 1, RANK_IS_LATE, RANK_IS_GONE, RANK_DIFFERS };

// A table has one row a transfer: these words, then the addresses of its sources and targets.
enum Column : u32 {
  BYTES,
  FIRST_TILE,
  DETAIL,  // direct: the widest access that suits every address. plan: the bytes in a chunk
  PLACES
};

// One launch.
struct Call {
  u64 spilled;  // the table's address, if it does not fit in `words`
  u64 tiles;
  u64 barrier;      // a Barrier
  u64 receipt;      // a word in host memory that gets 1 when the launch is done, or 0
  u64 status;       // the status words; once there is a fault, every spin gives up
  u64 timeout_ns;  // the longest that one spin may last
  u64 reciprocal;   // 2^64 / divisor, rounded up
  u64 program;      // a Program
  u64 scale;        // the bits of a factor, in the accumulator's type
  u32 op, divisor;
  u32 rows, row_words;
  u32 sources, targets, first_target;
  u32 tile_bytes;
  u32 units;               // the launches that make up the call
  u32 guide, guide_shift;  // the table's word `guide + (tile >> guide_shift)` bounds a tile's row
  u32 scales;
  u32 packet_bytes;  // the data that a packet slot holds
  u32 stands_alone;  // the launches touch nothing of each other's but packets and flags, and so need no barrier
  u64 words[INLINE_WORDS];

  DEVICE u64 word(u32 index) const { return spilled ? load<u64>(spilled + 8 * u64(index)) : words[index]; }
};

// The table from some word on.
struct Words {
  const Call& call;
  u32 first;

  DEVICE u64 operator[](u32 index) const { return call.word(first + index); }
  DEVICE Words operator+(u32 count) const { return {call, first + count}; }
};

// A piece of a table on its way to device memory.
struct Spill {
  u64 address, count;
  u64 words[SPILL_WORDS];
};

// float32 elements and their bfloat16 forms.
struct Conversion {
  u64 wide, narrow, count, first_block;
};

struct Conversions {
  u32 count, narrows;
  Conversion entries[CONVERSIONS];
};

// The bytes of one tensor.
struct Extent {
  u64 address, bytes, first_block;
};

struct Extents {
  u64 hashes;  // a word for each block
  u64 count;
  Extent entries[EXTENTS];
};

// One fold of narrow floats, in which some operands are float32.
struct Mixed {
  u64 sources[MAX_RANKS], targets[MAX_RANKS];
  u64 wide_sources;  // a bit each
  u32 source_count, target_count, wide_targets;
  u32 count, op;
  u32 divisor;  // or 0
  u32 scales;
  float scale;
};

// One pass over the elements of a tensor.
enum TransformKind : u32 { MULTIPLY, DIVIDE, TO_KEYS_FOR_MIN, TO_KEYS_FOR_MAX, FROM_KEYS };

struct Transform {
  u64 source, target, bytes;
  u64 factor;      // the bits of an element, or with `factor_bytes` its address
  u64 reciprocal;  // as in a Call
  u32 factor_bytes, divisor;
  TransformKind kind;
  u32 element;  // the number of the dtype
};

// One step of a call that the proxy thread serves.
enum CommandKind : u32 { COPY, FOLD, MIXED_FOLD, END };

struct Command {
  CommandKind kind;
  u32 element;  // the number of a fold's dtype
  u32 width;    // a power of two that divides every address
  u32 padding;
  u64 bytes;
  u64 reciprocal, scale;  // as in a Call
  Mixed operands;
};

// Such a call's launch. All of these are in host memory.
struct Served {
  u64 status;
  u64 posted;    // the count of commands so far
  u64 done;      // u64[blocks]: how many of them each block has done
  u64 commands;  // a ring
};
constexpr u32 COMMANDS = 64;

// The barrier between the launches of one call. Each GPU has its own, and polls only that.
struct Barrier {
  u64 epoch;     // calls so far
  u64 finished;  // blocks of this launch that are done
  u64 me, units;
  u64 inbox[MAX_RANKS];
  u64 outbox[MAX_RANKS];  // the address of this GPU's word in each peer's inbox
};

// The lanes of a plan that run on one GPU.
struct Program {
  u64 starts;  // u32[lanes + 1]: each lane's first instruction
  u64 instructions, operands;
  u64 epochs;  // u64[instances][lanes]: tiles that each block has run, over all calls
  u64 packet_stride;  // packets are [instances][2] sets of slots, this far apart
  u32 lanes;
  u32 channels;  // flags are u64[instances][channels]
  u32 parts;     // rows that the plan covers at once
  u32 padding;
};

// Waits, then at most one move, then signals. Its operands lie in that order too.
struct Instruction {
  u32 first_operand;
  u32 part, chunk;  // whose length the move has; `part` is NO_PART for a whole tile
  u16 waits, sources, targets, signals;
  u32 completes;  // the fold has every rank's share, so an average divides here and a scale applies
};
constexpr u32 NO_PART = ~0u;

struct Operand {
  u64 at;  // flag or packets: the address in instance 0. place: a column, or a launch unit if it is scratch
  i32 index;  // flag: the count to reach in the first tile. place: a scratch chunk, -1 or IN_PACKETS
  u16 per_tile, peer;
};
constexpr i32 IN_PACKETS = -2;
constexpr u32 SENDER_SHIFT = 57;  // above it, the address of packets has one more than the unit that sends them

static_assert(sizeof(Call) == 1408 && sizeof(Spill) == 3984 && sizeof(Barrier) == 1056);
static_assert(sizeof(Program) == 56 && sizeof(Instruction) == 24 && sizeof(Operand) == 16 && sizeof(Transform) == 56);
static_assert(sizeof(Conversions) == 3976 && sizeof(Extents) == 3856 && sizeof(Mixed) == 1064 && sizeof(Command) == 1104);

// The entry of Conversions or Extents that this block works on.
template <class List>
DEVICE const auto& entry_of_block(const List& list) {
  u32 low = 0, high = list.count - 1;
  ROLLED while (low < high) {
    const u32 middle = (low + high + 1) / 2;
    if (list.entries[middle].first_block <= block_index()) low = middle;
    else high = middle - 1;
  }
  return list.entries[low];
}

// The first of the `group` rows that hold `tile`, which becomes relative to them. Every block of the direct
// kernel starts here with no load in flight, so the guide narrows the search to a step or two.
DEVICE Words find_rows(const Call& call, u32 group, u64& tile) {
  const Words table{call, 0};
  if (call.rows == group) return table;
  const u64 bounds = table[call.guide + u32(tile >> call.guide_shift)];
  const u32 stride = group * call.row_words;
  u32 low = u32(bounds), high = u32(bounds >> 32);
  ROLLED while (low < high) {
    const u32 middle = (low + high + 1) / 2;
    if (table[middle * stride + FIRST_TILE] <= tile) low = middle;
    else high = middle - 1;
  }
  const Words rows = table + low * stride;
  tile -= rows[FIRST_TILE];
  return rows;
}
