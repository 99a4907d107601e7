// Runs a plan with packets. A packet is 4 bytes of data and a 4-byte flag in one 8-byte word, which cannot tear, so a
// reader that sees this tile's flag has this tile's data. Compiled once for each ELEMENT.
#include "lanes.cuh"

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

// A pack takes four packets. Plain operands go through here too, at any alignment.
struct Packed {
  static DEVICE u64 packets_at(u64 base, u32 i) { return base % (1ull << SENDER_SHIFT) + 32 * i; }
  static DEVICE u32 bytes_of(u32 i) { return 16 * i >= carriage().bytes ? 0 : carriage().bytes - 16 * i; }

  static DEVICE Pack read(u64 base, u32 i, u32) {
    Pack pack{};
    if (base >> SENDER_SHIFT) {
      const u64 address = packets_at(base, i);
      Spin spin{carriage().status, carriage().timeout_ns};
      u64 words[4];
      const u32 flag = carriage().flag;
      ROLLED for (;;) {
        load_packets(address, words[0], words[1]);
        load_packets(address + 16, words[2], words[3]);
        if (words[0] >> 32 == flag && words[1] >> 32 == flag && words[2] >> 32 == flag && words[3] >> 32 == flag) break;
        if (spin.goes_on((base >> SENDER_SHIFT) - 1)) continue;
        carriage().has_failed = true;
        break;
      }
      UNROLL for (int k = 0; k < 4; k++) pack.words[k] = u32(words[k]);
    } else if (bytes_of(i) >= 16 && base % 16 == 0) {
      load_vector(base + 16 * i, pack.words);
    } else {
      u64 low = 0, high = 0;
      ROLLED for (u32 k = bytes_of(i) < 16 ? bytes_of(i) : 16; k-- > 0;) {
        high = high << 8 | low >> 56;
        low = low << 8 | load<u8>(base + 16 * i + k);
      }
      pack.set(0, low);
      pack.set(1, high);
    }
    return pack;
  }

  // After a failure, nothing must look like a packet that has arrived.
  static DEVICE void write(u64 base, u32 i, u32, const Pack& pack) {
    if (carriage().has_failed) return;
    if (base >> SENDER_SHIFT) {
      const u64 address = packets_at(base, i), flag = u64(carriage().flag) << 32;
      store_packets(address, flag | pack.words[0], flag | pack.words[1]);
      store_packets(address + 16, flag | pack.words[2], flag | pack.words[3]);
    } else if (bytes_of(i) >= 16 && base % 16 == 0) {
      store_vector(base + 16 * i, pack.words);
    } else {
      u64 low = pack.get<u64>(0), high = pack.get<u64>(1);
      ROLLED for (u32 k = 0; k < 16 && k < bytes_of(i); k++, high >>= 8) {
        store(base + 16 * i + k, u8(low));
        low = low >> 8 | high << 56;
      }
    }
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

KERNEL(256, 4) packets(BY_VALUE Call call) { run<Packets<ELEMENT>>(call); }
