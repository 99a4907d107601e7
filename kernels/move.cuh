// The one data loop: a team of threads folds its sources in order, or copies its one source, into every target.
#pragma once
#include "elements.cuh"

struct Block {
  static DEVICE u32 index() { return thread_index(); }
  static DEVICE u32 count() { return thread_count(); }
};

struct Warp {
  static DEVICE u32 index() { return index_in_warp(); }
  static DEVICE u32 count() { return WARP; }
};

template <class Addresses, class Threads = Block>
struct Move {
  using Team = Threads;

  Addresses sources, targets;
  u32 source_count, target_count;
  u64 offset;  // added to every address
  u32 bytes;
  u32 width;  // a power of two that divides every address
  u32 op;
  bool divides;
  Divisor divisor;
  bool scales;
  u64 scale;
};

// Pack `i` of `packs`, in accesses of one Word. An elementwise op does not care which elements share a
// pack, so the words of one lie `packs` apart and each access is coalesced across the warp.
template <class Word>
struct Spread {
  static constexpr int words = 16 / sizeof(Word);

  static DEVICE Pack read(u64 base, u32 i, u32 packs) {
    Pack pack;
    if constexpr (words == 1) load_vector(base + i * 16, pack.words);
    else UNROLL for (int k = 0; k < words; k++) pack.set(k, load<Word>(base + (i + k * packs) * u32(sizeof(Word))));
    return pack;
  }

  static DEVICE void write(u64 base, u32 i, u32 packs, const Pack& pack) {
    if constexpr (words == 1) store_vector(base + i * 16, pack.words);
    else UNROLL for (int k = 0; k < words; k++) store(base + (i + k * packs) * u32(sizeof(Word)), pack.get<Word>(k));
  }
};

// One element a pack, for the tail.
template <class Word>
struct Single {
  static DEVICE Pack read(u64 base, u32 i, u32) {
    Pack pack{};
    pack.set(0, load<Word>(base + i * u32(sizeof(Word))));
    return pack;
  }

  static DEVICE void write(u64 base, u32 i, u32, const Pack& pack) { store(base + i * u32(sizeof(Word)), pack.get<Word>(0)); }
};

template <class Access, int depth, class Move>
DEVICE void write_all(const Move& move, u64 offset, u32 first, u32 packs, const Pack (&out)[depth]) {
  ROLLED for (u32 t = 0; t < move.target_count; t++) {
    const u64 base = move.targets[t] + offset;
    UNROLL for (int d = 0; d < depth; d++)
      if (const u32 i = first + d * Move::Team::count(); d == 0 || i < packs) Access::write(base, i, packs, out[d]);
  }
}

// Past the end a thread reads its first pack again, which costs less than a branch around each load.
template <class Access, class Team, int depth>
DEVICE void read_all(u64 base, u32 first, u32 packs, Pack (&in)[depth]) {
  UNROLL for (int d = 0; d < depth; d++) {
    const u32 i = first + d * Team::count();
    in[d] = Access::read(base, i < packs ? i : first, packs);
  }
}

template <class Access, int depth, class Move>
DEVICE void copy_at(const Move& move, u64 offset, u32 first, u32 packs) {
  Pack data[depth];
  read_all<Access, typename Move::Team>(move.sources[0] + offset, first, packs, data);
  write_all<Access>(move, offset, first, packs, data);
}

template <class Access, int depth, class Move>
DEVICE void copy_packs(const Move& move, u64 offset, u32 packs) {
  ROLLED for (u32 first = Move::Team::index(); first < packs; first += depth * Move::Team::count())
    copy_at<Access, depth>(move, offset, first, packs);
}

// Each thread has `depth` packs of `batch` sources in flight.
template <class E, Op op, class Access, int batch, int depth, int lanes, class Move>
DEVICE void accumulate(typename E::Wide (&wide)[depth][lanes], const Move& move, u64 offset, u32 first, u32 packs) {
  UNROLL for (int i = 0; i < depth * lanes; i++) wide[i / lanes][i % lanes] = E::identity(op);
  ROLLED for (u32 done = 0; done < move.source_count; done += batch) {
    const u32 left = move.source_count - done;
    Pack in[batch][depth]{};  // or those that a branch skips would hold their registers throughout the kernel
    UNROLL for (int s = 0; s < batch; s++)
      if (s == 0 || s < left) read_all<Access, typename Move::Team>(move.sources[done + s] + offset, first, packs, in[s]);
    UNROLL for (int s = 0; s < batch; s++)
      if (s == 0 || s < left)
        UNROLL for (int d = 0; d < depth; d++)
          UNROLL for (int i = 0; i < lanes; i++) wide[d][i] = E::template combine<op>(wide[d][i], E::widen(in[s][d], i));
  }
}

template <class E, int depth, int lanes, class Move>
DEVICE void finish_fold(const Move& move, typename E::Wide (&wide)[depth][lanes], Pack (&out)[depth]) {
  if (move.divides)
    UNROLL for (int i = 0; i < depth * lanes; i++) wide[i / lanes][i % lanes] = E::mean(wide[i / lanes][i % lanes], move.divisor);
  if (E::scalable && move.scales)
    UNROLL for (int i = 0; i < depth * lanes; i++) wide[i / lanes][i % lanes] *= E::factor(move.scale);
  UNROLL for (int d = 0; d < depth; d++)
    UNROLL for (int i = 0; i < lanes; i += 2) E::narrow(out[d], i, wide[d][i], wide[d][i + 1]);
}

// The op is a uniform branch rather than a kernel of its own, which keeps a dtype's module small enough
// to compile on first use.
template <class E, class Access, int depth, int batch, class Move>
DEVICE void fold_at(const Move& move, u64 offset, u32 first, u32 packs) {
  constexpr int lanes = 16 / sizeof(typename E::Bits);
  typename E::Wide wide[depth][lanes];
  if (move.op == SUM || move.op == AVG) accumulate<E, SUM, Access, batch>(wide, move, offset, first, packs);
  else if (move.op == PROD) accumulate<E, PROD, Access, batch>(wide, move, offset, first, packs);
  else if (move.op == MIN) accumulate<E, MIN, Access, batch>(wide, move, offset, first, packs);
  else accumulate<E, MAX, Access, batch>(wide, move, offset, first, packs);

  Pack out[depth];
  finish_fold<E>(move, wide, out);
  write_all<Access>(move, offset, first, packs, out);
}

template <class E, class Access, int depth, int batch, class Move>
DEVICE void fold_packs(const Move& move, u64 offset, u32 packs) {
  ROLLED for (u32 first = Move::Team::index(); first < packs; first += depth * Move::Team::count())
    fold_at<E, Access, depth, batch>(move, offset, first, packs);
}

template <int depth, class Move>
DEVICE void copy(const Move& move) {
  const u32 packs = move.bytes / 16;
  if (move.width >= 16) copy_packs<Spread<Pack>, depth>(move, move.offset, packs);
  else if (move.width >= 4) copy_packs<Spread<u32>, 1>(move, move.offset, packs);
  else if (move.width == 2) copy_packs<Spread<u16>, 1>(move, move.offset, packs);
  else copy_packs<Spread<u8>, 1>(move, move.offset, packs);
  copy_packs<Single<u8>, 1>(move, move.offset + packs * 16, move.bytes % 16);
}

template <class E, int depth, int batch, class Move>
DEVICE void fold(const Move& move) {
  using Bits = typename E::Bits;
  const u32 packs = move.bytes / 16;
  if (move.width >= 16) fold_packs<E, Spread<Pack>, depth, batch>(move, move.offset, packs);
  else if (sizeof(Bits) < 4 && move.width >= 4) fold_packs<E, Spread<u32>, 1, batch>(move, move.offset, packs);
  else fold_packs<E, Spread<Bits>, 1, sizeof(Bits) < 4 ? 1 : batch>(move, move.offset, packs);
  fold_packs<E, Single<Bits>, 1, 1>(move, move.offset + packs * 16, move.bytes % 16 / sizeof(Bits));
}

// For a move of at most one pack a thread, which is aligned unless it is a few elements long. Without the
// other cases it fits in few enough registers to fill the GPU.
template <class E, int batch, class Move>
DEVICE void move_aligned(const Move& move) {
  using Bits = typename E::Bits;
  const u32 packs = move.width >= 16 ? move.bytes / 16 : 0, rest = (move.bytes - 16 * packs) / sizeof(Bits);
  if constexpr (folds<E>) {
    if (thread_index() < packs) fold_at<E, Spread<Pack>, 1, batch>(move, move.offset, thread_index(), packs);
    if (thread_index() < rest) fold_at<E, Single<Bits>, 1, 1>(move, move.offset + 16 * packs, thread_index(), rest);
  } else {
    if (thread_index() < packs) copy_at<Spread<Pack>, 1>(move, move.offset, thread_index(), packs);
    if (thread_index() < rest) copy_at<Single<Bits>, 1>(move, move.offset + 16 * packs, thread_index(), rest);
  }
}
