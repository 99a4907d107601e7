// Each dtype: its accumulator, and how 16 bytes of it widen and narrow. Gives the bits that
// ext/reduce/src/elements.rs gives.
#pragma once
#include "abi.cuh"

struct alignas(16) Pack {
  u32 words[4];

  template <class T>
  DEVICE T get(int i) const {
    if constexpr (sizeof(T) == 8) return T(words[2 * i] | u64(words[2 * i + 1]) << 32);
    else return T(words[i * sizeof(T) / 4] >> (i * sizeof(T) % 4 * 8));
  }

  // Elements must be set in order.
  template <class T>
  DEVICE void set(int i, T value) {
    if constexpr (sizeof(T) == 8) {
      words[2 * i] = u32(value), words[2 * i + 1] = u32(u64(value) >> 32);
    } else {
      const u32 word = i * sizeof(T) / 4, shift = i * sizeof(T) % 4 * 8;
      words[word] = (shift ? words[word] : 0) | (u32(value) & (~0u >> (32 - 8 * sizeof(T)))) << shift;
    }
  }
};

struct Divisor {
  u32 value;
  u64 reciprocal;

  // Exact while `dividend * value` is below 2^64.
  DEVICE u64 quotient(u64 dividend) const { return high_product(dividend, reciprocal); }
};

template <class F>
struct Floating {
  using Wide = F;
  static constexpr bool scalable = true;

  static DEVICE F identity(u32 op) {
    const F infinity = float_of(0x7f800000);
    return op == PROD ? F(1) : op == MIN ? infinity : op == MAX ? -infinity : F(-0.0);
  }

  template <Op op>
  static DEVICE F combine(F a, F b) {
    if constexpr (op == PROD) return a * b;
    else if constexpr (op == MIN) return a != a || b != b ? F(float_of(0x7fc00000)) : least(a, b);
    else if constexpr (op == MAX) return a != a || b != b ? F(float_of(0x7fc00000)) : greatest(a, b);
    else return a + b;
  }

  static DEVICE F mean(F sum, Divisor by) { return sum / F(by.value); }
  static DEVICE F factor(u64 bits) { return sizeof(F) == 8 ? F(double_of(bits)) : F(float_of(u32(bits))); }
};

struct Float64 : Floating<double> {
  using Bits = u64;
  static DEVICE double widen(const Pack& pack, int i) { return double_of(pack.get<u64>(i)); }
  static DEVICE void narrow(Pack& pack, int i, double a, double b) { pack.set(i, bits_of(a)), pack.set(i + 1, bits_of(b)); }
};

struct Float32 : Floating<float> {
  using Bits = u32;
  static DEVICE float widen(const Pack& pack, int i) { return float_of(pack.words[i]); }
  static DEVICE void narrow(Pack& pack, int i, float a, float b) { pack.set(i, bits_of(a)), pack.set(i + 1, bits_of(b)); }
};

struct Float16 : Floating<float> {
  using Bits = u16;
  static DEVICE float widen(const Pack& pack, int i) { return widen_f16(pack.get<u16>(i)); }
  static DEVICE void narrow(Pack& pack, int i, float a, float b) { pack.set(i, narrow_f16(a)), pack.set(i + 1, narrow_f16(b)); }
};

// Drops the low `dropped` bits, rounding to nearest even.
DEVICE u32 round_off(u32 bits, int dropped) { return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped; }

#if !HAS_NARROW_FLOAT_INSTRUCTIONS
DEVICE u32 narrow_bf16(float value) { return value != value ? 0x7fff : round_off(bits_of(value), 16); }

template <int fraction_bits, int bias, int largest>
DEVICE u32 narrow_f8(float value) {
  const float size = least(float_of(bits_of(value) & 0x7fffffff), float(largest));
  // Adding a float whose last place is the smallest denormal leaves the rounded denormal in the low bits.
  constexpr u32 aligner = (127 + 24 - bias - fraction_bits) << 23;
  const u32 denormal = bits_of(size + float_of(aligner)) - aligner;
  const u32 normal = round_off(bits_of(size) - ((127 - bias) << 23), 23 - fraction_bits);
  const u32 code = bits_of(size) < (128 - bias) << 23 ? denormal : normal;
  return value != value ? 0x7f : code | (bits_of(value) >> 24 & 0x80);
}

DEVICE u32 narrow_bf16_pair(float a, float b) { return narrow_bf16(a) | narrow_bf16(b) << 16; }
DEVICE u32 narrow_e4m3_pair(float a, float b) { return narrow_f8<3, 7, 448>(a) | narrow_f8<3, 7, 448>(b) << 8; }
DEVICE u32 narrow_e5m2_pair(float a, float b) { return narrow_f8<2, 15, 57344>(a) | narrow_f8<2, 15, 57344>(b) << 8; }
#endif

struct BFloat16 : Floating<float> {
  using Bits = u16;
  static DEVICE float widen(const Pack& pack, int i) { return float_of(i % 2 ? pack.words[i / 2] & 0xffff0000 : pack.words[i / 2] << 16); }
  static DEVICE void narrow(Pack& pack, int i, float a, float b) { pack.words[i / 2] = narrow_bf16_pair(a, b); }
};

struct Float8E4M3 : Floating<float> {
  using Bits = u8;
  static DEVICE float widen(const Pack& pack, int i) {
#if HAS_NARROW_FLOAT_INSTRUCTIONS
    return widen_f16(u16(e4m3_pair_as_f16(pack.get<u16>(i / 2)) >> (i % 2 * 16)));
#else
    const u32 code = pack.get<u8>(i), size = code & 0x7f;
    return widen_f16(u16(size == 0x7f ? 0x7e00 : (code & 0x80) << 8 | size << 7)) * 256.0f;
#endif
  }
  static DEVICE void narrow(Pack& pack, int i, float a, float b) { pack.set(i / 2, u16(narrow_e4m3_pair(a, b))); }
};

struct Float8E5M2 : Floating<float> {
  using Bits = u8;
  static DEVICE float widen(const Pack& pack, int i) { return widen_f16(u16(pack.get<u8>(i) << 8)); }
  static DEVICE void narrow(Pack& pack, int i, float a, float b) { pack.set(i / 2, u16(narrow_e5m2_pair(a, b))); }
};

// `Sum` holds the sum of all ranks' elements. Only an average needs it: the other ops work in `Word`.
template <class T, class Unsigned, class Word, class Sum>
struct Integer {
  using Bits = Unsigned;
  using Wide = Sum;
  static constexpr bool is_signed = T(-1) < T(1), scalable = false;
  static constexpr T highest = T(Unsigned(~Unsigned(0)) >> is_signed), lowest = T(~highest);

  static DEVICE Sum identity(u32 op) { return op == PROD ? 1 : op == MIN ? highest : op == MAX ? lowest : 0; }
  static DEVICE Sum factor(u64) { return 1; }
  static DEVICE Sum widen(const Pack& pack, int i) { return pack.get<T>(i); }
  static DEVICE void narrow(Pack& pack, int i, Sum a, Sum b) { pack.set(i, Bits(a)), pack.set(i + 1, Bits(b)); }

  template <Op op>
  static DEVICE Sum combine(Sum a, Sum b) {
    if constexpr (op == PROD) return sizeof(T) == 8 ? Sum(u64(a) * u64(b)) : Sum(i32(u32(a) * u32(b)));
    else if constexpr (op == MIN) return Word(a) < Word(b) ? Word(a) : Word(b);
    else if constexpr (op == MAX) return Word(a) > Word(b) ? Word(a) : Word(b);
    else return a + b;
  }

  static DEVICE Sum mean(Sum sum, Divisor by) {
    const bool negative = is_signed && sum < 0;
    const Sum size = negative ? -sum : sum;
    Sum quotient;
    if constexpr (sizeof(T) == 8) {
      const u64 top = u64(size >> 32), high = by.quotient(top);
      quotient = high << 32 | by.quotient((top - high * by.value) << 32 | u32(size));
    } else if constexpr (sizeof(T) == 1) {
      quotient = high_product(u32(size), u32(by.reciprocal >> 32) + 1);
    } else {
      quotient = by.quotient(size);
    }
    return negative ? -quotient : quotient;
  }
};

using Int64 = Integer<i64, u64, i64, __int128>;
using UInt64 = Integer<u64, u64, u64, __int128>;
using Int32 = Integer<i32, u32, i32, i64>;
using UInt32 = Integer<u32, u32, u32, i64>;
using Int16 = Integer<short, u16, i32, i32>;
using UInt16 = Integer<u16, u16, i32, i32>;
using Int8 = Integer<signed char, u8, i32, i32>;
using UInt8 = Integer<u8, u8, i32, i32>;

// For kernels that have every dtype. The order is that of `DType` in ext/plan/src/dtype.rs.
template <class... All>
struct ElementList {
  template <class Visit>
  static DEVICE void visit(u32 element, Visit visit) {
    u32 index = 0;
    ((index++ == element ? visit(All{}) : void()), ...);
  }
};
using Elements = ElementList<Float64, Float32, Float16, BFloat16, Float8E4M3, Float8E5M2, Int64, Int32, Int16, Int8, UInt64, UInt32, UInt16, UInt8>;

// Moved, never folded.
struct Bytes {
  using Bits = u8;
};

template <class E>
constexpr bool folds = true;
template <>
constexpr bool folds<Bytes> = false;

// Those of one pack.
template <class E>
constexpr int accumulator_bytes = sizeof(typename E::Wide) * 16 / sizeof(typename E::Bits);
template <>
constexpr int accumulator_bytes<Bytes> = 0;
