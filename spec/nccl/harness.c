// Runs a scenario in several processes: scenarios NAME RANKS GPUS RANKS_A_NODE
#define _GNU_SOURCE
#include "harness.h"
#include <dlfcn.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

// Longer than the library's timeout, so that only a hang of the library's own gets this far.
enum { PATIENCE_SECONDS = 240 };

#define DEFINE(name, ...) int (*name)(__VA_ARGS__);
DRIVER(DEFINE)

int rank, ranks, gpu;
UniqueId unique_id;
Stream stream;
char context[200];

static struct {
  _Atomic int arrivals;
  _Atomic bool has_failed;
  _Atomic double time_of_death;
}* shared;

void fail(const char* file, int line, const char* condition) {
  fprintf(stderr, "rank %d, %s:%d, %s: %s does not hold. The last error: %s\n", rank, file, line, context, condition, ncclGetLastError(NULL));
  shared->has_failed = true;
  exit(1);
}

double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec / 1e9;
}

void meet(void) {
  const int goal = (shared->arrivals++ / ranks + 1) * ranks;
  for (; shared->arrivals < goal; usleep(1000)) CHECK(!shared->has_failed);
}

double time_of_death(bool dies) {
  if (dies) shared->time_of_death = now();
  return shared->time_of_death;
}

void use_gpu(int gpu) {
  void* primary;
  MUST(cuDevicePrimaryCtxRetain(&primary, gpu));
  MUST(cuCtxSetCurrent(primary));
}

Stream new_stream(void) {
  Stream made;
  MUST(cuStreamCreate(&made, 1));
  return made;
}

Comm join(void) {
  Comm comm;
  MUST(ncclCommInitRank(&comm, ranks, unique_id, rank));
  return comm;
}

Result async_error(Comm comm) {
  Result result;
  MUST(ncclCommGetAsyncError(comm, &result));
  return result;
}

void* allocate(size_t bytes) {
  void* memory;
  MUST(cuMemAlloc_v2(&memory, bytes));
  return memory;
}

void upload(void* target, const void* source, size_t bytes) {
  MUST(cuMemcpyAsync(target, source, bytes, stream));
  MUST(cuStreamSynchronize(stream));
}

void download(void* target, const void* source, size_t bytes) {
  MUST(cuStreamSynchronize(stream));
  upload(target, source, bytes);
}

int* filled(int value, size_t count) {
  int* tensor = allocate(4 * count);
  MUST(cuMemsetD32Async(tensor, value, count, stream));
  MUST(cuStreamSynchronize(stream));
  return tensor;
}

bool holds(const int* tensor, int value, size_t count) {
  int* copy = malloc(4 * count);
  download(copy, tensor, 4 * count);
  bool all = true;
  EACH(index, count) all &= copy[index] == value;
  free(copy);
  return all;
}

void check_sum(Comm comm, int own, int expected) {
  int* tensor = filled(own, 100);
  MUST(ncclAllReduce(tensor, tensor, 100, I32, SUM, comm, stream));
  CHECK(holds(tensor, expected, 100));
  MUST(async_error(comm));
}

uint64_t noise(uint64_t seed, uint64_t index) {
  uint64_t bits = (seed + 1) * 0x9e3779b97f4a7c15 + index;
  EACH(round, 3) bits = (bits ^ bits >> 31) * 0xd1342543de82ef95;
  return bits ^ bits >> 32;
}

static void run_rank(void (*scenario)(void), int gpus, int ranks_a_node) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  alarm(PATIENCE_SECONDS);
  char node[20];
  snprintf(node, sizeof node, "node %d", rank / ranks_a_node);
  setenv("IGNIS_HOST_ID", node, 1);
  if (gpus) {
    void* driver = dlopen("libcuda.so.1", RTLD_NOW);
#define LOAD(name, ...) CHECK(driver && (name = dlsym(driver, #name)));
    DRIVER(LOAD)
    MUST(cuInit(0));
    use_gpu(gpu = rank % gpus);
    stream = new_stream();
  }
  scenario();
  printf("rank %d is done\n", rank);
  exit(0);
}

int main(int argc, char** argv) {
  shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  void* scenario = argc == 5 ? dlsym(RTLD_DEFAULT, argv[1]) : NULL;
  CHECK(scenario);
  ranks = atoi(argv[2]);
  MUST(ncclGetUniqueId(&unique_id));
  for (rank = 0; rank < ranks; rank++)
    if (fork() == 0) run_rank(scenario, atoi(argv[3]), atoi(argv[4]));
  while (wait(NULL) > 0) {}
  return shared->has_failed;
}
