// The GPU's share of a call on a stream between nodes. The proxy thread steps through the call and gives UCX the slots, but must not
// call the driver. So this kernel stays for the whole call, and makes each copy or fold that the thread posts to a ring in host
// memory. A call may have several dtypes, so it has them all.
#include "barrier.cuh"
#include "mixed.cuh"
#include "move.cuh"

constexpr u32 THREADS = 512, TILE_BYTES = 32 << 10;

template <class E>
DEVICE void fold_tile(const Move<const u64*>& move) {
  using Bits = typename E::Bits;
  const u32 packs = move.width >= 16 ? move.bytes / 16 : 0;
  fold_packs<E, Spread<Pack>, 1, 2>(move, move.offset, packs);
  fold_packs<E, Single<Bits>, 1, 1>(move, move.offset + 16 * packs, (move.bytes - 16 * packs) / sizeof(Bits));
}

DEVICE void carry_mixed(const Command& command) {
  constexpr u32 A_BLOCK = THREADS * MIXED_A_THREAD;
  ROLLED for (u32 first = block_index() * A_BLOCK; first < command.operands.count; first += block_count() * A_BLOCK) {
    if (command.element == 2) fold_mixed<Float16, THREADS>(command.operands, first);
    else if (command.element == 3) fold_mixed<BFloat16, THREADS>(command.operands, first);
    else if (command.element == 4) fold_mixed<Float8E4M3, THREADS>(command.operands, first);
    else fold_mixed<Float8E5M2, THREADS>(command.operands, first);
  }
}

DEVICE void carry(const Command& command) {
  const Mixed& given = command.operands;
  Move<const u64*> move{given.sources, given.targets, given.source_count, given.target_count, 0, 0, command.width, given.op,
                        given.divisor != 0, {given.divisor, command.reciprocal}, given.scales != 0, command.scale};
  ROLLED for (move.offset = block_index() * TILE_BYTES; move.offset < command.bytes; move.offset += block_count() * TILE_BYTES) {
    move.bytes = command.bytes - move.offset < TILE_BYTES ? u32(command.bytes - move.offset) : TILE_BYTES;
    if (command.kind == COPY) copy<4>(move);
    else Elements::visit(command.element, [&](auto element) { fold_tile<decltype(element)>(move); });
  }
}

// Returns false once the call has been given up. Only the host times it out, since that knows who is late.
DEVICE bool await_command(const Served& call, u64 number) {
  ROLLED while (!load_acquire(call.status + FAULT_WORD, true))
    if (load_acquire(call.posted, true) > number) return true;
  return false;
}

KERNEL(THREADS, 1) served(BY_VALUE Served call) {
  SHARED(Command, command);
  const u64 done = call.done + 8 * block_index();
  ROLLED for (u64 number = load<u64>(done);; number++) {
    if (!block_sync_all(thread_index() != 0 || await_command(call, number))) return;
    const u64 entry = call.commands + number % COMMANDS * sizeof(Command);
    if (thread_index() < sizeof(Command) / 8) reinterpret_cast<u64*>(&command)[thread_index()] = load<u64>(entry + 8 * thread_index());
    block_sync();
    const CommandKind kind = command.kind;
    if (kind == MIXED_FOLD) carry_mixed(command);
    else if (kind != END) carry(command);
    block_sync();
    if (thread_index() == 0) store_release(done, number + 1, true);
    if (kind == END) return;
  }
}
