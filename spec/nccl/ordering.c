// Messages, groups, streams and graphs: what runs together, and what after what.
#include <unistd.h>
#include "harness.h"

enum { NOT_READY = 600, GLOBAL_CAPTURE = 0 };
// More than the slots of one channel hold, so that a send needs its receive.
enum { LONG = 1 << 20 };

static int next(void) { return (rank + 1) % ranks; }
static int previous(void) { return (rank + ranks - 1) % ranks; }

void sends_and_receives(void) {
  enum { TURNS = 15, COUNT = 50 };
  Comm comm = join();
  CASE("more messages than one launch takes, also from a rank to itself");
  int *in = allocate(4 * ranks * TURNS * COUNT), *out = filled(-1, ranks * TURNS * COUNT);
  EACH(at, ranks * TURNS) MUST(cuMemsetD32Async(in + at * COUNT, 1000 * rank + at, COUNT, stream));
  MUST(ncclGroupStart());
  EACH(at, ranks * TURNS) MUST(ncclSend(in + at * COUNT, at % TURNS * 3, I32, at / TURNS, comm, stream));
  EACH(at, ranks * TURNS) MUST(ncclRecv(out + at * COUNT, at % TURNS * 3, I32, at / TURNS, comm, stream));
  MUST(ncclGroupEnd());
  EACH(from, ranks) EACH(turn, TURNS) {
    const int* message = out + (from * TURNS + turn) * COUNT;
    CHECK(holds(message, 1000 * from + rank * TURNS + turn, turn * 3) && holds(message + turn * 3, -1, COUNT - turn * 3));
  }

  CASE("a ring in place");
  int* tensor = filled(rank, LONG);
  MUST(ncclGroupStart());
  MUST(ncclSend(tensor, LONG, I32, next(), comm, stream));
  MUST(ncclRecv(tensor, LONG, I32, previous(), comm, stream));
  MUST(ncclGroupEnd());
  CHECK(holds(tensor, previous(), LONG));

  CASE("a chain of lone calls");
  if (rank > 0) MUST(ncclRecv(tensor, 1000, I32, rank - 1, comm, stream));
  if (rank < ranks - 1) MUST(ncclSend(tensor, 1000, I32, rank + 1, comm, stream));
  CHECK(holds(tensor, ranks - 1, 1000));
  MUST(ncclCommDestroy(comm));
}

// The other ranks begin only once rank 0's calls have all returned.
void calls_return_at_once(void) {
  Comm comm = join();
  int *sum = filled(1, 100), *spread = filled(rank, 3 * LONG), *message = filled(rank, 100);
  if (rank > 0) meet();
  // Each needs something new: a kernel, or more memory of the library's.
  MUST(ncclAllReduce(sum, sum, 100, I32, SUM, comm, stream));
  MUST(ncclAllReduce(sum, sum, 50, U64, SUM, comm, stream));
  MUST(ncclAllReduce(sum, sum, 100, U32, SUM, comm, stream));
  MUST(ncclBroadcast(spread + 1, spread, 3 * LONG - 1, I32, 0, comm, stream));
  if (rank == 0) MUST(ncclRecv(message, 100, I32, 1, comm, stream));
  if (rank == 1) MUST(ncclSend(message, 100, I32, 0, comm, stream));
  if (rank == 0) {
    CHECK(cuStreamQuery(stream) == NOT_READY && async_error(comm) == OK);
    meet();
  }
  CHECK(holds(sum, ranks * ranks * ranks, 100) && holds(spread, 0, 3 * LONG - 1) && holds(message, rank ?: 1, 100));
  MUST(ncclCommDestroy(comm));
}

void groups(void) {
  Comm comm = join(), twin;
  Config config = CONFIG;
  config.max_blocks = 1;
  MUST(ncclCommSplit(comm, 0, rank, &twin, &config));
  Stream other = new_stream();
  MUST(ncclGroupStart());
  MUST(ncclGroupEnd());

  CASE("nested, on two streams, with two communicators on one");
  int *sum = filled(1, 100), *most = filled(rank, 100), *sent = filled(rank, LONG), *received = filled(-1, LONG);
  MUST(ncclGroupStart());
  MUST(ncclSend(sent, LONG, I32, next(), rank % 2 ? twin : comm, stream));
  MUST(ncclGroupStart());
  MUST(ncclAllReduce(sum, sum, 100, I32, SUM, comm, other));
  MUST(ncclAllReduce(most, most, 100, I32, MAX, twin, stream));
  MUST(ncclGroupEnd());
  CHECK(holds(most, rank, 100));
  MUST(ncclRecv(received, LONG, I32, previous(), previous() % 2 ? twin : comm, stream));
  MUST(ncclGroupEnd());
  MUST(cuStreamSynchronize(other));
  CHECK(holds(sum, ranks, 100) && holds(most, ranks - 1, 100) && holds(received, previous(), LONG));

  CASE("with a call that is refused");
  MUST(ncclGroupStart());
  MUST(ncclAllReduce(sum, sum, 100, I32, SUM, comm, stream));
  FAILS(ncclBcast(sum, 100, I32, ranks, comm, stream), INVALID_ARGUMENT, "root");
  FAILS(ncclGroupEnd(), INVALID_ARGUMENT, "root");
  CHECK(holds(sum, ranks, 100));
  check_sum(comm, 1, ranks);
  MUST(ncclCommDestroy(twin));
  MUST(ncclCommDestroy(comm));
}

// Holds a stream up until the word is set.
static volatile int* hold(Stream held) {
  int* word;
  MUST(cuMemHostAlloc((void**)&word, 4, 3));
  *word = 0;
  MUST(cuStreamWaitValue32_v2(held, word, 1, 0));
  return word;
}

void calls_keep_their_order_across_streams(void) {
  Comm comm = join();
  check_sum(comm, 1, ranks);
  int* tensor = filled(1, 100);
  Stream first = new_stream();
  volatile int* word = hold(first);
  MUST(ncclAllReduce(tensor, tensor, 100, I32, SUM, comm, first));
  MUST(ncclAllReduce(tensor, tensor, 100, I32, AVG, comm, NULL));
  MUST(ncclAllReduce(tensor, tensor, 100, I32, PROD, comm, stream));
  usleep(100000);
  CHECK(cuStreamQuery(stream) == NOT_READY);
  *word = 1;
  int power = 1;
  EACH(turn, ranks) power *= ranks;
  CHECK(holds(tensor, power, 100));
  MUST(ncclCommDestroy(comm));
}

// It has a sum, a product with a factor, and a ring whose two ends are on different communicators or not.
static Graph capture(Comm comm, Comm twin, int* tensor, int* received) {
  Graph graph, executable;
  Op doubled;
  MUST(ncclRedOpCreatePreMulSum(&doubled, &(int){2}, I32, SCALAR_ON_HOST, comm));
  MUST(cuStreamBeginCapture_v2(stream, GLOBAL_CAPTURE));
  MUST(ncclAllReduce(tensor, tensor, 100, I32, SUM, comm, stream));
  MUST(ncclReduce(tensor, tensor, 100, I32, doubled, 0, comm, stream));
  MUST(ncclGroupStart());
  MUST(ncclSend(tensor, 100, I32, next(), rank % 2 ? twin : comm, stream));
  MUST(ncclRecv(received, 100, I32, previous(), previous() % 2 ? twin : comm, stream));
  MUST(ncclGroupEnd());
  MUST(cuStreamEndCapture(stream, &graph));
  MUST(cuGraphInstantiateWithFlags(&executable, graph, 0));
  MUST(cuGraphDestroy(graph));
  return executable;
}

void graphs(void) {
  Comm comm = join(), twin;
  MUST(ncclCommSplit(comm, 0, rank, &twin, NULL));
  int *tensor = filled(-1, 100), *received = filled(-1, 100), *count = filled(1, 100);
  Stream other = new_stream();
  if (rank > 0) meet();
  Graph graphs[] = {capture(comm, comm, tensor, received), capture(comm, twin, tensor, received)};
  if (rank == 0) meet();
  CHECK(holds(tensor, -1, 100));
  for (int turn = 1; turn <= 4; turn++) {
    CASE("replay %d", turn);
    MUST(cuMemsetD32Async(tensor, turn, 100, stream));
    MUST(cuGraphLaunch(graphs[turn % 2], stream));
    MUST(ncclAllReduce(count, count, 100, I32, SUM, comm, other));
    const int sum = turn * ranks, at_root = 2 * ranks * sum;
    CHECK(holds(tensor, rank == 0 ? at_root : sum, 100) && holds(received, previous() == 0 ? at_root : sum, 100));
  }
  MUST(cuStreamSynchronize(other));
  CHECK(holds(count, ranks * ranks * ranks * ranks, 100));
  MUST(cuGraphExecDestroy(graphs[0]));
  MUST(ncclCommDestroy(twin));
  MUST(ncclCommDestroy(comm));
  MUST(cuGraphExecDestroy(graphs[1]));
}

static void replay_after(Result (*end)(Comm)) {
  Comm comm = join();
  Graph graph = capture(comm, comm, filled(1, 100), filled(1, 100));
  meet();
  MUST(end(comm));
  meet();
  if (rank == 0) MUST(cuGraphLaunch(graph, stream) || cuStreamSynchronize(stream));
  meet();
}

void a_replay_after_destroy(void) { replay_after(ncclCommDestroy); }
void a_replay_after_abort(void) { replay_after(ncclCommAbort); }
