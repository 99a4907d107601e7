// Where each collective's elements go.
#include "harness.h"

typedef enum { ALL_REDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, ALL_GATHER, ALL_TO_ALL, GATHER, SCATTER, KINDS } Kind;
typedef enum { APART, IN_PLACE, OVERLAPPING, LAYOUTS } Layout;
enum { MOST_COUNT = 20011, MARGIN = 3, UNTOUCHED = 0x55555555 };

static uint32_t element(int from, size_t index) { return noise(from, index); }

static uint32_t sum(size_t index) {
  uint32_t total = 0;
  EACH(from, ranks) total += element(from, index);
  return total;
}

static uint32_t expected(Kind kind, int root, size_t count, size_t index) {
  switch (kind) {
    case ALL_REDUCE: case REDUCE: return sum(index);
    case REDUCE_SCATTER: return sum(rank * count + index);
    case BROADCAST: return element(root, index);
    case ALL_GATHER: case GATHER: return element(index / count, index % count);
    case ALL_TO_ALL: return element(index / count, rank * count + index % count);
    default: return element(root, rank * count + index);
  }
}

static Result call(Kind kind, void* in, void* out, size_t count, int root, Comm comm) {
  switch (kind) {
    case ALL_REDUCE: return ncclAllReduce(in, out, count, U32, SUM, comm, stream);
    case REDUCE: return ncclReduce(in, out, count, U32, SUM, root, comm, stream);
    case REDUCE_SCATTER: return ncclReduceScatter(in, out, count, U32, SUM, comm, stream);
    case BROADCAST: return in == out ? ncclBcast(out, count, U32, root, comm, stream) : ncclBroadcast(in, out, count, U32, root, comm, stream);
    // Where nothing is folded, only the bytes must agree.
    case ALL_GATHER: return ncclAllGather(in, out, rank % 2 ? count : 4 * count, rank % 2 ? F32 : I8, comm, stream);
    case ALL_TO_ALL: return ncclAlltoAll(in, out, count, U32, comm, stream);
    case GATHER: return ncclGather(in, out, count, U32, root, comm, stream);
    default: return ncclScatter(in, out, count, U32, root, comm, stream);
  }
}

// Both tensors lie in one arena, all of which is compared afterwards.
static void check(Comm comm, uint32_t* arena, Kind kind, Layout layout, size_t count, int root) {
  const bool lacks_input = rank != root && (kind == BROADCAST || kind == SCATTER), lacks_output = rank != root && (kind == REDUCE || kind == GATHER);
  const bool splits = kind == REDUCE_SCATTER || kind == SCATTER, joins = kind == ALL_GATHER || kind == GATHER;
  const size_t inputs = lacks_input ? 0 : count * (splits || kind == ALL_TO_ALL ? ranks : 1);
  const size_t outputs = lacks_output ? 0 : count * (joins || kind == ALL_TO_ALL ? ranks : 1);
  const size_t in = MARGIN + (layout == IN_PLACE && joins ? rank * count : 0);
  const size_t out = MARGIN + (layout == APART ? inputs + MARGIN : layout == OVERLAPPING ? 1 : splits ? rank * count : 0);
  const size_t length = 2 * ranks * count + 3 * MARGIN;

  uint32_t *wanted = malloc(4 * length), *found = malloc(4 * length);
  EACH(index, length) wanted[index] = index - in < inputs ? element(rank, index - in) : UNTOUCHED;
  upload(arena, wanted, 4 * length);
  MUST(call(kind, lacks_input && layout != IN_PLACE ? NULL : arena + in, lacks_output ? NULL : arena + out, count, root, comm));
  EACH(index, outputs) wanted[out + index] = expected(kind, root, count, index);
  download(found, arena, 4 * length);
  CHECK(memcmp(found, wanted, 4 * length) == 0);
  free(wanted);
  free(found);
}

void every_collective(void) {
  const size_t counts[] = {0, 1, 301, MOST_COUNT};
  Comm comm = join();
  void* arena;
  MUST(ncclMemAlloc(&arena, 4 * (2 * ranks * MOST_COUNT + 3 * MARGIN)));
  EACH(kind, KINDS) EACH(layout, LAYOUTS) EACH(size, LENGTH(counts)) {
    CASE("collective %zu in layout %zu of %zu", kind, layout, counts[size]);
    check(comm, arena, kind, layout, counts[size], (layout + size) % ranks);
  }
  MUST(ncclCommFinalize(comm));
  MUST(ncclCommDestroy(comm));
  MUST(ncclMemFree(arena));
}
