// What every scenario has. A scenario is a function that runs in each process, and ends that on the first wrong thing.
#pragma once
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "api.h"

extern int rank, ranks, gpu;
// A process that is no rank has made it.
extern UniqueId unique_id;
extern Stream stream;
// Says which case a failure is in.
extern char context[200];

#define CASE(...) snprintf(context, sizeof context, __VA_ARGS__)
#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define MUST(call) CHECK((call) == 0)
#define FAILS(call, code, text) CHECK((call) == (code) && strstr(ncclGetLastError(NULL), text))
#define EACH(name, count) for (size_t name = 0; name < (size_t)(count); name++)
#define LENGTH(array) (sizeof(array) / sizeof *(array))

_Noreturn void fail(const char* file, int line, const char* condition);
double now(void);
// A barrier of the processes, of which the library knows nothing.
void meet(void);
// For a process that is about to die. Returns when that was, in the others.
double time_of_death(bool dies);

void use_gpu(int gpu);
Stream new_stream(void);
// The communicator of all processes.
Comm join(void);
Result async_error(Comm);

void* allocate(size_t bytes);
// These two wait for `stream`.
void upload(void* target, const void* source, size_t bytes);
void download(void* target, const void* source, size_t bytes);
int* filled(int value, size_t count);
bool holds(const int* tensor, int value, size_t count);
// An all-reduce of the ranks' numbers.
void check_sum(Comm, int own, int expected);

// Random, but the same in every process.
uint64_t noise(uint64_t seed, uint64_t index);
