// As much of NCCL's interface and of the CUDA driver's as the scenarios use, so that they build without either's headers.
#pragma once
#include <limits.h>
#include <stddef.h>
#include <stdint.h>

typedef struct Opaque *Comm, *Stream, *Graph;
typedef struct { char bytes[128]; } UniqueId;
typedef enum { OK, CUDA_ERROR, SYSTEM_ERROR, INTERNAL_ERROR, INVALID_ARGUMENT, INVALID_USAGE, REMOTE_ERROR } Result;
typedef enum { SUM, PROD, MAX, MIN, AVG } Op;
typedef enum { I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16, E4M3, E5M2, TYPES } Type;
enum { SCALAR_ON_DEVICE, SCALAR_ON_HOST };
enum { NO_COLOR = -1, SHRINK_DEFAULT, SHRINK_ABORT };

typedef struct {
  size_t size;
  unsigned magic, version;
  int blocking, cluster_size, min_blocks, max_blocks;
  char rest[48];
} Config;
#define CONFIG {sizeof(Config), 0xcafebeef, 22809, INT_MIN, INT_MIN, INT_MIN, INT_MIN, {0}}

Result ncclGetVersion(int* version);
const char* ncclGetErrorString(Result);
const char* ncclGetLastError(Comm);
Result ncclMemAlloc(void** pointer, size_t bytes);
Result ncclMemFree(void* pointer);

Result ncclGetUniqueId(UniqueId*);
Result ncclCommInitRank(Comm*, int size, UniqueId, int rank);
Result ncclCommInitRankConfig(Comm*, int size, UniqueId, int rank, Config*);
Result ncclCommInitRankScalable(Comm*, int size, int rank, int count, UniqueId*, Config*);
Result ncclCommInitAll(Comm*, int count, const int* gpus);
Result ncclCommSplit(Comm, int color, int key, Comm* part, Config*);
Result ncclCommShrink(Comm, int* excluded, int count, Comm* rest, Config*, int flags);
Result ncclCommFinalize(Comm);
Result ncclCommDestroy(Comm);
Result ncclCommAbort(Comm);
Result ncclCommCount(Comm, int*);
Result ncclCommUserRank(Comm, int*);
Result ncclCommCuDevice(Comm, int*);
Result ncclCommGetAsyncError(Comm, Result*);

Result ncclGroupStart(void);
Result ncclGroupEnd(void);
Result ncclRedOpCreatePreMulSum(Op*, void* scalar, Type, int residence, Comm);
Result ncclRedOpDestroy(Op, Comm);
Result ncclAllReduce(const void* in, void* out, size_t count, Type, Op, Comm, Stream);
Result ncclReduce(const void* in, void* out, size_t count, Type, Op, int root, Comm, Stream);
Result ncclReduceScatter(const void* in, void* out, size_t count, Type, Op, Comm, Stream);
Result ncclBroadcast(const void* in, void* out, size_t count, Type, int root, Comm, Stream);
Result ncclBcast(void* tensor, size_t count, Type, int root, Comm, Stream);
Result ncclAllGather(const void* in, void* out, size_t count, Type, Comm, Stream);
Result ncclAlltoAll(const void* in, void* out, size_t count, Type, Comm, Stream);
Result ncclGather(const void* in, void* out, size_t count, Type, int root, Comm, Stream);
Result ncclScatter(const void* in, void* out, size_t count, Type, int root, Comm, Stream);
Result ncclSend(const void* in, size_t count, Type, int peer, Comm, Stream);
Result ncclRecv(void* out, size_t count, Type, int peer, Comm, Stream);

// The driver is loaded at run time, so each of these is a pointer.
#define DRIVER(X) \
  X(cuInit, unsigned flags) \
  X(cuDevicePrimaryCtxRetain, void** context, int gpu) \
  X(cuCtxSetCurrent, void* context) \
  X(cuMemAlloc_v2, void** pointer, size_t bytes) \
  X(cuMemcpyAsync, void* target, const void* source, size_t bytes, Stream) \
  X(cuMemsetD32Async, void* target, unsigned value, size_t count, Stream) \
  X(cuMemHostAlloc, void** pointer, size_t bytes, unsigned flags) \
  X(cuStreamCreate, Stream*, unsigned flags) \
  X(cuStreamQuery, Stream) \
  X(cuStreamSynchronize, Stream) \
  X(cuStreamWaitValue32_v2, Stream, void* word, unsigned value, unsigned flags) \
  X(cuStreamBeginCapture_v2, Stream, int mode) \
  X(cuStreamEndCapture, Stream, Graph*) \
  X(cuGraphInstantiateWithFlags, Graph* executable, Graph, unsigned long long flags) \
  X(cuGraphLaunch, Graph executable, Stream) \
  X(cuGraphExecDestroy, Graph executable) \
  X(cuGraphDestroy, Graph)
#define DECLARE(name, ...) extern int (*name)(__VA_ARGS__);
DRIVER(DECLARE)
