// NCCL's arithmetic, for every dtype and op.
#include <math.h>
#include "harness.h"

enum { PREMUL_ON_HOST = AVG + 1, PREMUL_ON_DEVICE, OPS, COUNT = 37 };

// An integer has no bits of mantissa.
static const struct Format { int bytes, mantissa; bool is_signed; } FORMATS[TYPES] = {
  [I8] = {1, 0, true}, [U8] = {1, 0, false}, [I32] = {4, 0, true}, [U32] = {4, 0, false}, [I64] = {8, 0, true}, [U64] = {8, 0, false},
  [F16] = {2, 10, true}, [F32] = {4, 23, true}, [F64] = {8, 52, true}, [BF16] = {2, 7, true}, [E4M3] = {1, 3, true}, [E5M2] = {1, 2, true}};

// For zeros, NaNs, and normal numbers that the format holds exactly.
static uint64_t encode(struct Format format, double value) {
  const int bits = 8 * format.bytes, bias = (1 << (bits - format.mantissa - 2)) - 1;
  const uint64_t sign = 1ull << (bits - 1);
  if (isnan(value)) return sign - 1;
  if (value == 0) return 0;
  const int exponent = ilogb(value);
  const double mantissa = ldexp(ldexp(fabs(value), -exponent) - 1, format.mantissa);
  CHECK(mantissa == floor(mantissa));
  return (value < 0 ? sign : 0) | (uint64_t)(exponent + bias) << format.mantissa | (uint64_t)mantissa;
}

// Every result on four ranks has three significant bits at most. A minimum and a maximum also meet NaNs, at times in all ranks.
static double float_input(int op, int from, size_t index) {
  const uint64_t bits = noise(from, index);
  if (op == MIN || op == MAX) return index % 9 == 0 || bits % 4 == 0 ? NAN : (int)(bits / 4 % 15) - 7;
  return op == PROD ? (const double[]){1, -1, 2, 0.5}[bits % 4] : (int)(bits % 3) - 1;
}

static double float_factor(int from) { return from % 2 ? -2 : 1; }

static uint64_t float_result(struct Format format, int op, size_t index) {
  double result = op == PROD ? 1 : op == MIN || op == MAX ? NAN : 0;
  EACH(from, ranks) {
    const double value = float_input(op, from, index) * (op > AVG ? float_factor(from) : 1);
    result = op == PROD ? result * value : op == MIN ? fmin(result, value) : op == MAX ? fmax(result, value) : result + value;
  }
  return encode(format, op == AVG ? result / ranks : result);
}

static __int128 wrapped(struct Format format, uint64_t bits) {
  const int spare = 64 - 8 * format.bytes;
  return format.is_signed ? (__int128)((int64_t)(bits << spare) >> spare) : (__int128)(bits << spare >> spare);
}

static uint64_t integer_factor(int from) { return noise(from + 100, 0); }

// The inputs take the whole range, so sums wrap round. An average divides what is left.
static uint64_t integer_result(struct Format format, int op, size_t index) {
  __int128 result = 0;
  EACH(from, ranks) {
    const __int128 value = wrapped(format, noise(from, index) * (op > AVG ? integer_factor(from) : 1));
    if (from == 0 || (op == MIN && value < result) || (op == MAX && value > result)) result = value;
    else if (op != MIN && op != MAX) result = wrapped(format, op == PROD ? (uint64_t)result * (uint64_t)value : (uint64_t)(result + value));
  }
  return op == AVG ? result / ranks : result;
}

static void check_results(struct Format format, int op, const char* tensor, size_t first, size_t count) {
  char found[8 * COUNT];
  download(found, tensor, count * format.bytes);
  EACH(index, count) {
    uint64_t wanted = (format.mantissa ? float_result : integer_result)(format, op, first + index), bits = 0;
    memcpy(&bits, found + index * format.bytes, format.bytes);
    // Neither a zero's sign nor a NaN's is fixed.
    const uint64_t magnitude = ~0ull >> (65 - 8 * format.bytes);
    if (format.mantissa && (wanted == 0 || wanted == magnitude)) bits &= magnitude;
    CHECK(memcmp(&bits, &wanted, format.bytes) == 0);
  }
}

void every_op(void) {
  Comm comm = join();
  char *in = allocate(8 * COUNT * ranks), *out = allocate(8 * COUNT), *on_device = allocate(8), input[8 * COUNT * ranks], kept[sizeof input];
  EACH(type, TYPES) EACH(op, OPS) {
    CASE("dtype %zu, op %zu", type, op);
    const struct Format format = FORMATS[type];
    EACH(index, COUNT * ranks) {
      const uint64_t bits = format.mantissa ? encode(format, float_input(op, rank, index)) : noise(rank, index);
      memcpy(input + index * format.bytes, &bits, format.bytes);
    }
    upload(in, input, sizeof input);
    uint64_t factor = format.mantissa ? encode(format, float_factor(rank)) : integer_factor(rank);
    Op own = op;
    if (op == PREMUL_ON_HOST) MUST(ncclRedOpCreatePreMulSum(&own, &factor, type, SCALAR_ON_HOST, comm));
    if (op == PREMUL_ON_DEVICE) {
      MUST(ncclRedOpCreatePreMulSum(&own, on_device, type, SCALAR_ON_DEVICE, comm));
      upload(on_device, &factor, 8);
    }
    factor = 0;

    MUST(ncclReduceScatter(in, out, COUNT, type, own, comm, stream));
    check_results(format, op, out, rank * COUNT, COUNT);
    MUST(ncclReduce(in, out, COUNT, type, own, type % ranks, comm, stream));
    if (rank == (int)type % ranks) check_results(format, op, out, 0, COUNT);
    download(kept, in, sizeof kept);
    CHECK(memcmp(kept, input, sizeof kept) == 0);

    MUST(ncclGroupStart());
    MUST(ncclAllReduce(in, in, COUNT, type, own, comm, stream));
    if (op > AVG) MUST(ncclRedOpDestroy(own, comm));
    MUST(ncclGroupEnd());
    check_results(format, op, in, 0, COUNT);
  }
  MUST(ncclCommDestroy(comm));
}

static float rough(int from, size_t index) { return ldexpf((int32_t)noise(from, index), noise(from + 100, index) % 20); }

void same_bits_at_every_size(void) {
  enum { MOST = 70001 };
  static float numbers[MOST];
  Comm comm = join();
  float *in = allocate(sizeof numbers), *out = allocate(sizeof numbers);
  EACH(index, MOST) numbers[index] = rough(rank, index);
  upload(in, numbers, sizeof numbers);
  for (size_t count = MOST; count > 0; count /= 9) {
    CASE("%zu elements", count);
    MUST(ncclAllReduce(in, out, count, F32, SUM, comm, stream));
    download(numbers, out, 4 * count);
    EACH(index, count) {
      float in_rank_order = rough(0, index);
      for (int from = 1; from < ranks; from++) in_rank_order += rough(from, index);
      CHECK(numbers[index] == in_rank_order);
    }
  }
  MUST(ncclCommDestroy(comm));
}
