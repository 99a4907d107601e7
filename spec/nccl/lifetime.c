// How communicators start, divide, fail and end.
#include <pthread.h>
#include <signal.h>
#include <unistd.h>
#include "harness.h"

static void check_place(Comm comm, int wanted_rank, int wanted_size, int wanted_gpu) {
  int own, size, device;
  MUST(ncclCommUserRank(comm, &own));
  MUST(ncclCommCount(comm, &size));
  MUST(ncclCommCuDevice(comm, &device));
  CHECK(own == wanted_rank && size == wanted_size && device == wanted_gpu);
}

// For four ranks.
void split_and_shrink(void) {
  Comm comm, halves, few, rest;
  MUST(ncclCommInitRankScalable(&comm, ranks, rank, 1, &unique_id, &(Config)CONFIG));
  MUST(ncclGroupStart());
  MUST(ncclCommSplit(comm, rank % 2, -rank, &halves, NULL));
  MUST(ncclCommSplit(comm, rank == 0 ? NO_COLOR : rank / 2, 0, &few, NULL));
  MUST(ncclGroupEnd());
  check_place(halves, 1 - rank / 2, 2, gpu);
  check_sum(halves, rank, rank % 2 ? 4 : 2);
  CHECK((few == NULL) == (rank == 0));
  if (few) check_place(few, rank / 3, rank == 1 ? 1 : 2, gpu);
  if (few) check_sum(few, rank, rank == 1 ? 1 : 5);
  MUST(ncclCommDestroy(few));
  MUST(ncclCommAbort(halves));
  check_sum(comm, rank, 6);
  if (rank > 0) MUST(ncclCommShrink(comm, (int[]){0}, 1, &rest, NULL, SHRINK_DEFAULT));
  MUST(ncclCommDestroy(comm));
  if (rank == 0) return;
  check_place(rest, rank - 1, 3, gpu);
  check_sum(rest, rank + 1, 9);
  MUST(ncclCommDestroy(rest));
}

// For one process with four GPUs.
void ranks_of_one_thread(void) {
  enum { GPUS = 4 };
  Comm all[GPUS], reversed[GPUS], twice[2];
  Stream streams[GPUS];
  int* tensors[GPUS];
  MUST(ncclCommInitAll(all, GPUS, NULL));
  MUST(ncclGroupStart());
  EACH(own, GPUS) {
    use_gpu(own);
    stream = streams[own] = new_stream();
    tensors[own] = filled(own, 20000);
    MUST(ncclCommInitRank(&reversed[own], GPUS, unique_id, GPUS - 1 - own));
  }
  MUST(ncclGroupEnd());
  MUST(ncclGroupStart());
  EACH(own, GPUS) MUST(ncclAllReduce(tensors[own], tensors[own], 20000, I32, SUM, all[own], streams[own]));
  EACH(own, GPUS) MUST(ncclAllReduce(tensors[own], tensors[own], 20000, U32, SUM, all[own], streams[own]));
  MUST(ncclGroupEnd());
  MUST(cuMemsetD32Async(tensors[GPUS - 1], 7, 100, stream));
  MUST(ncclGroupStart());
  EACH(own, GPUS) MUST(ncclBcast(tensors[own], 100, I32, 0, reversed[own], streams[own]));
  MUST(ncclGroupEnd());
  EACH(own, GPUS) {
    use_gpu(own);
    stream = streams[own];
    check_place(reversed[own], GPUS - 1 - own, GPUS, own);
    CHECK(holds(tensors[own], 7, 100) && holds(tensors[own] + 100, 24, 19900));
  }
  FAILS(ncclAllReduce(tensors[0], tensors[0], 1, I32, SUM, all[0], streams[1]), INVALID_ARGUMENT, "The stream is on GPU 1");
  EACH(own, GPUS) MUST(ncclCommDestroy(all[own]) || ncclCommDestroy(reversed[own]));
  FAILS(ncclCommInitAll(twice, 2, (int[]){1, 1}), INVALID_USAGE, "in one process and on one GPU");
}

// The stream goes on, and the failure is known by then.
static void check_failure(Comm comm, Result code, const char* text) {
  MUST(cuStreamSynchronize(stream));
  FAILS(async_error(comm), code, text);
  FAILS(ncclAllReduce(NULL, NULL, 0, I32, SUM, comm, stream), code, text);
}

static void check_mismatch(size_t count, Type type, const char* theirs) {
  Comm comm = join();
  int* tensor = filled(1, 50000);
  check_sum(comm, 1, ranks);
  const bool is_odd_one = rank == 1;
  if (!is_odd_one) MUST(ncclAllReduce(tensor, tensor, 100, F32, MIN, comm, stream));
  // Two ranks that differ fail the communicator for all, also for one that has yet to make its call.
  meet();
  if (is_odd_one) MUST(ncclAllReduce(tensor, tensor, count, type, MIN, comm, stream));
  // The others may have failed by now.
  if (is_odd_one && count == 0) ncclAllReduce(tensor, tensor, 100, F32, MIN, comm, stream);
  check_failure(comm, INVALID_USAGE, theirs);
  FAILS(async_error(comm), INVALID_USAGE, "all_reduce (min) of 100 float32 as collective 2");
  FAILS(ncclCommDestroy(comm), INVALID_USAGE, theirs);
}

void sizes_differ(void) { check_mismatch(50000, F32, "all_reduce (min) of 50000 float32 as collective 2"); }
void one_size_is_zero(void) { check_mismatch(0, F32, "all_reduce (min) of 0 float32 as collective 2"); }
void dtypes_differ(void) { check_mismatch(100, U32, "all_reduce (min) of 100 uint32 as collective 2"); }

// For two ranks.
void messages_differ(void) {
  Comm comm = join();
  int* tensor = filled(rank, 200);
  MUST(rank ? ncclRecv(tensor, 200, I32, 0, comm, stream) : ncclSend(tensor, 100, I32, 1, comm, stream));
  if (rank) check_failure(comm, INVALID_USAGE, "800");
  meet();
  FAILS(async_error(comm), INVALID_USAGE, "400 bytes");
  MUST(ncclCommAbort(comm));
}

void a_rank_is_late(void) {
  Comm first = join(), comm;
  int* tensor = filled(1, 100);
  check_sum(first, 1, ranks);
  setenv("IGNIS_TIMEOUT", "3", 1);
  MUST(ncclCommSplit(first, 0, 0, &comm, NULL));
  if (rank != 1) MUST(ncclAllReduce(tensor, tensor, 100, I32, SUM, comm, stream));
  if (rank != 1) check_failure(comm, REMOTE_ERROR, "Timed out after 3 s");
  meet();
  CHECK(strstr(ncclGetLastError(NULL), "IGNIS_TIMEOUT") || rank == 1);
  MUST(ncclCommAbort(comm));
  check_sum(first, 1, ranks);
}

static void* abort_soon(void* comm) {
  usleep(200000);
  MUST(ncclCommAbort(comm));
  return NULL;
}

void abort_frees_the_stream(void) {
  Comm comm = join();
  int* tensor = filled(1, 100);
  meet();
  if (rank == 0) {
    pthread_t thread;
    EACH(turn, 20) MUST(ncclAllReduce(tensor, tensor, 100, F32, SUM, comm, stream));
    MUST(pthread_create(&thread, NULL, abort_soon, comm));
    MUST(cuStreamSynchronize(stream));
    MUST(pthread_join(thread, NULL));
  }
  meet();
  if (rank == 0) return;
  ncclAllReduce(tensor, tensor, 100, F32, SUM, comm, stream);
  check_failure(comm, REMOTE_ERROR, "Lost rank 0");
  MUST(ncclCommAbort(comm));
}

// For four ranks.
void a_rank_is_killed(void) {
  Comm comm = join(), rest;
  int* tensor = filled(1, 100);
  check_sum(comm, 1, ranks);
  if (rank != 2) MUST(ncclAllReduce(tensor, tensor, 100, I32, SUM, comm, stream));
  meet();
  time_of_death(rank == 2);
  if (rank == 2) raise(SIGKILL);
  check_failure(comm, REMOTE_ERROR, "Lost rank 2, whose process has ended.");
  CHECK(now() - time_of_death(false) < 10 && !strstr(ncclGetLastError(NULL), "shrink"));
  FAILS(ncclCommSplit(comm, 0, 0, &rest, NULL), REMOTE_ERROR, "Lost rank 2");
  MUST(ncclCommShrink(comm, (int[]){2}, 1, &rest, NULL, SHRINK_ABORT));
  MUST(ncclCommDestroy(comm));
  check_sum(rest, rank, 4);
  MUST(ncclCommDestroy(rest));
}

void a_rank_leaves_before_a_split(void) {
  Comm comm = join(), part = comm;
  if (rank != 1) FAILS(ncclCommSplit(comm, 0, 0, &part, NULL), REMOTE_ERROR, "Lost rank 1");
  CHECK(rank == 1 || part == NULL);
  if (rank == 1) MUST(ncclCommDestroy(comm));
  meet();
}

void a_rank_is_claimed_twice(void) {
  Comm comm;
  FAILS(ncclCommInitRank(&comm, ranks, unique_id, rank ?: 1), INVALID_USAGE, "none has come as rank 0");
}

// For four ranks.
void meetings_fail(void) {
  Comm comm = join(), other;
  FAILS(rank == 3 ? ncclCommShrink(comm, NULL, 0, &other, NULL, SHRINK_DEFAULT) : ncclCommSplit(comm, 0, 0, &other, NULL), INVALID_USAGE, "for a shrink");
  setenv("IGNIS_TIMEOUT", "2", 1);
  meet();
  if (rank == 1 || rank == 2) FAILS(ncclCommShrink(comm, (int[]){0}, 1, &other, NULL, SHRINK_DEFAULT), REMOTE_ERROR, "rank 3 never came to the shrink");
  if (rank == 3) FAILS(ncclCommInitRank(&other, 2, unique_id, 1), REMOTE_ERROR, "at least one of the 2 ranks never came to the start");
  check_sum(comm, 1, ranks);
}
