// Runs a plan with packets, whose flag counts the tiles. Compiled once for each ELEMENT.
#include "lanes.cuh"
#include "packets.cuh"

// A slot's far end may go unused for long. It is rewritten this often, so that an old flag never comes round again.
constexpr i64 REFRESH_EPOCHS = 1 << 30;

// What the threads of a block share during one move.
struct Carriage {
  u64 status, timeout_ns;
  u32 flag, bytes, packs;
  bool has_failed;
};

DEVICE Carriage& carriage() {
  SHARED(Carriage, shared);
  return shared;
}

// Plain operands go through here too, at any alignment.
struct Packed {
  static DEVICE u64 packets_at(u64 base, u32 i) { return base % (1ull << SENDER_SHIFT) + 32 * i; }
  static DEVICE u32 bytes_of(u32 i) { return 16 * i >= carriage().bytes ? 0 : carriage().bytes - 16 * i; }

  static DEVICE Pack read(u64 base, u32 i, u32) {
    Pack pack{};
    if (base >> SENDER_SHIFT) {
      const u64 address = packets_at(base, i);
      Spin spin{carriage().status, carriage().timeout_ns};
      ROLLED while (!receive_pack(address, 16, carriage().flag, pack)) {
        if (spin.goes_on((base >> SENDER_SHIFT) - 1)) continue;
        carriage().has_failed = true;
        break;
      }
    } else {
      pack = read_bytes(base + 16 * i, bytes_of(i));
    }
    return pack;
  }

  // After a failure, nothing must look like a packet that has arrived.
  static DEVICE void write(u64 base, u32 i, u32, const Pack& pack) {
    if (carriage().has_failed) return;
    if (base >> SENDER_SHIFT) send_pack(packets_at(base, i), 16, carriage().flag, pack);
    else write_bytes(base + 16 * i, bytes_of(i), pack);
  }
};

template <class E>
struct Packets {
  static constexpr bool has_packets = true;

  // Even an empty piece sends one pack, since the plan counts on the order that it brings.
  static DEVICE void begin(const Call& call, const Pass& pass, u32 bytes) {
    if (thread_index() != 0) return;
    const u32 covered = pass.epoch % REFRESH_EPOCHS < REFRESH_EPOCHS - 2 ? bytes : call.packet_bytes;
    carriage() = {call.status, call.timeout_ns, u32(pass.epoch + 1), bytes, covered ? (covered + 15) / 16 : 1, false};
  }

  static DEVICE bool carry(const Move<const u64*>& move) {
    if (move.source_count == 1) copy_packs<Packed, 1>(move, 0, carriage().packs);
    if constexpr (folds<E>)
      if (move.source_count > 1) fold_packs<E, Packed, 1, 1>(move, 0, carriage().packs);
    return block_sync_all(!carriage().has_failed);
  }
};

KERNEL(1024, 1) packets(BY_VALUE Call call) { run<Packets<ELEMENT>>(call); }
