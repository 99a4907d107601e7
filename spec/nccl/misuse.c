// Bad handles and arguments, and what the library lacks.
#include <dlfcn.h>
#include "harness.h"

static void start_badly(void) {
  Comm comm = (Comm)1;
  Config config = CONFIG;
  FAILS(ncclCommInitRank(&comm, 1, (UniqueId){"junk"}, 0), INVALID_ARGUMENT, "unique id");
  CHECK(comm == NULL);
  FAILS(ncclCommInitRank(NULL, 1, unique_id, 0), INVALID_ARGUMENT, "is null");
  FAILS(ncclCommInitRank(&comm, 2, unique_id, 2), INVALID_ARGUMENT, "The rank is 2");
  FAILS(ncclCommInitRank(&comm, 2, unique_id, -1), INVALID_ARGUMENT, "The rank is -1");
  FAILS(ncclCommInitRank(&comm, 0, unique_id, 0), INVALID_ARGUMENT, "1 to 1024 ranks");
  FAILS(ncclCommInitRank(&comm, 1025, unique_id, 0), INVALID_ARGUMENT, "1 to 1024 ranks");
  FAILS(ncclCommInitRankScalable(&comm, 1, 0, 0, &unique_id, NULL), INVALID_ARGUMENT, "at least one");
  FAILS(ncclCommInitRankScalable(&comm, 1, 0, 1, NULL, NULL), INVALID_ARGUMENT, "is null");
  FAILS(ncclCommInitAll(&comm, -1, NULL), INVALID_ARGUMENT, "number of GPUs is -1");
  FAILS(ncclCommInitAll(&comm, 1, (int[]){99}), INVALID_ARGUMENT, "99");
  config.max_blocks = 0;
  FAILS(ncclCommInitRankConfig(&comm, 1, unique_id, 0, &config), INVALID_ARGUMENT, "maxCTAs is 0");
  config.magic = 0;
  FAILS(ncclCommInitRankConfig(&comm, 1, unique_id, 0, &config), INVALID_ARGUMENT, "NCCL_CONFIG_INITIALIZER");
}

static void call_badly(Comm comm, char* tensor) {
  static int pageable[4];
  FAILS(ncclAllReduce(tensor, tensor, 1, TYPES, SUM, comm, stream), INVALID_ARGUMENT, "ncclAllReduce: The datatype is 12");
  FAILS(ncclAllReduce(tensor, tensor, 1, I32, -1, comm, stream), INVALID_ARGUMENT, "The op is -1");
  FAILS(ncclAllReduce(NULL, tensor, 1, I32, SUM, comm, stream), INVALID_ARGUMENT, "The send buffer");
  FAILS(ncclAllReduce(tensor, NULL, 1, I32, SUM, comm, stream), INVALID_ARGUMENT, "The receive buffer");
  FAILS(ncclAllReduce(tensor, pageable, 1, I32, SUM, comm, stream), INVALID_ARGUMENT, "pageable host memory");
  FAILS(ncclAllReduce(tensor + 1, tensor + 1, 1, I32, SUM, comm, stream), INVALID_ARGUMENT, "not aligned");
  FAILS(ncclAllReduce(tensor, tensor, 1 << 30, I32, SUM, comm, stream), INVALID_ARGUMENT, "shorter");
  FAILS(ncclAllGather(tensor, tensor, SIZE_MAX / 2, I32, comm, stream), INVALID_ARGUMENT, "more than any GPU holds");
  FAILS(ncclAllReduce(tensor, tensor, 1, I32, SUM, comm, (Stream)24), INVALID_ARGUMENT, "not the handle of a CUDA stream");
  FAILS(ncclReduce(tensor, tensor, 1, I32, SUM, -1, comm, stream), INVALID_ARGUMENT, "is -1");
  FAILS(ncclSend(tensor, 1, I32, ranks, comm, stream), INVALID_ARGUMENT, "The peer is");
  FAILS(ncclSend(tensor, 1, I32, rank, comm, stream), INVALID_USAGE, "sends itself messages of [4] bytes");
  FAILS(ncclGroupEnd(), INVALID_USAGE, "no group");
}

static void misuse_ops(Comm comm, char* tensor) {
  Op op;
  FAILS(ncclRedOpCreatePreMulSum(&op, NULL, I32, SCALAR_ON_HOST, comm), INVALID_ARGUMENT, "is null");
  FAILS(ncclRedOpCreatePreMulSum(&op, tensor, I32, SCALAR_ON_HOST, comm), INVALID_ARGUMENT, "is on a GPU");
  FAILS(ncclRedOpCreatePreMulSum(&op, tensor, I32, 2, comm), INVALID_ARGUMENT, "residence");
  MUST(ncclRedOpCreatePreMulSum(&op, &op, I32, SCALAR_ON_DEVICE, comm));
  FAILS(ncclAllReduce(tensor, tensor, 1, I32, op, comm, stream), INVALID_ARGUMENT, "The op's scalar");
  FAILS(ncclAllReduce(tensor, tensor, 1, F32, op, comm, stream), INVALID_ARGUMENT, "created for int32");
  MUST(ncclRedOpDestroy(op, comm));
  FAILS(ncclAllReduce(tensor, tensor, 1, I32, op, comm, stream), INVALID_ARGUMENT, "The op is");
  FAILS(ncclRedOpDestroy(op, comm), INVALID_ARGUMENT, "The op is");
  FAILS(ncclRedOpDestroy(SUM, comm), INVALID_ARGUMENT, "The op is 0");
}

// Only rank 0 makes the bad calls, and they leave no trace.
void bad_arguments(void) {
  Comm comm = join(), other;
  char* tensor = allocate(1024);
  int number;
  if (rank == 0) {
    start_badly();
    call_badly(comm, tensor);
    misuse_ops(comm, tensor);
    FAILS(ncclCommSplit(comm, -2, 0, &other, NULL), INVALID_ARGUMENT, "The color is -2");
    FAILS(ncclCommShrink(comm, (int[]){0}, 1, &other, NULL, 0), INVALID_ARGUMENT, "cannot exclude rank 0");
    FAILS(ncclCommShrink(comm, (int[]){1}, 1, &other, NULL, 2), INVALID_ARGUMENT, "The flags are 2");
    FAILS(ncclCommCount(comm, NULL), INVALID_ARGUMENT, "is null");
    FAILS(ncclMemFree(tensor + 4), INVALID_ARGUMENT, "not the start of an allocation");
  }
  check_sum(comm, 1, ranks);

  MUST(ncclGroupStart());
  MUST(ncclAllReduce(tensor, tensor, 1, I32, SUM, comm, stream));
  MUST(ncclCommDestroy(comm));
  FAILS(ncclGroupEnd(), INVALID_USAGE, "has been destroyed");
  FAILS(ncclCommCount(comm, &number), INVALID_ARGUMENT, "is no communicator");
  FAILS(ncclCommAbort(comm), INVALID_ARGUMENT, "is no communicator");
}

void without_a_gpu(void) {
  const char* missing[] = {"ncclCommRegister", "ncclCommDeregister", "ncclCommWindowRegister", "ncclCommWindowDeregister", "ncclCommRevoke",
                           "ncclGroupSimulateEnd", "ncclDevCommCreate", "ncclDevCommDestroy", "ncclCommQueryProperties"};
  EACH(index, LENGTH(missing)) {
    Result (*function)(void) = dlsym(dlopen(NULL, RTLD_NOW), missing[index]);
    FAILS(function(), INVALID_USAGE, missing[index]);
  }
  int number;
  Comm comm;
  MUST(ncclGetVersion(&number));
  CHECK(number == 22809);
  CHECK(strstr(ncclGetErrorString(INVALID_ARGUMENT), "invalid argument") && strstr(ncclGetErrorString(-1), "unknown"));
  FAILS(ncclGetVersion(NULL), INVALID_ARGUMENT, "ncclGetVersion: The pointer to the version is null");
  FAILS(ncclGetUniqueId(NULL), INVALID_ARGUMENT, "is null");
  FAILS(ncclCommCount(NULL, &number), INVALID_ARGUMENT, "The communicator is null");
  FAILS(ncclAllReduce(NULL, NULL, 0, I32, SUM, (Comm)&number, NULL), INVALID_ARGUMENT, "is no communicator");
  MUST(ncclCommDestroy(NULL) || ncclCommAbort(NULL) || ncclMemFree(NULL));
  setenv("CUDA_VISIBLE_DEVICES", "", 1);
  FAILS(ncclCommInitRank(&comm, 1, unique_id, 0), CUDA_ERROR, "NVIDIA driver");
  setenv("NCCL_SOCKET_IFNAME", "=none", 1);
  FAILS(ncclGetUniqueId(&unique_id), SYSTEM_ERROR, "NCCL_SOCKET_IFNAME==none");
}
