// Runs a kernel's blocks on one core of the CPU.
#pragma once

#include "block.h"

enum { MOST_THREADS = 256, MOST_SHARED_BYTES = 99 << 10 };

typedef struct {
  const void *function;  // the handle, which is stale once its module is unloaded
  const emulated_kernel *kernel;
  const char *name;
  uint32_t blocks, threads, shared_bytes;
  int64_t arguments[];
} launch;

typedef struct {
  emulated_fault kind;
  const char *site, *other_site;  // either may be NULL
  int block, thread;
} kernel_fault;

typedef struct core core;

// NULL if there is no memory. A core lasts as long as the process.
core *new_core(void);
// `seed` chooses the order of lanes and warps, here and below.
void begin_launch(core *core, const launch *launch, uint64_t seed);
// NULL if all went well.
const kernel_fault *run_block(core *core, uint32_t index, uint64_t seed);
// For the handler of a signal that a fibre raised.
__attribute__((noreturn)) void abandon_block(bool is_of_memory, const void *address);

static inline uint64_t scramble(uint64_t x) {
  x = (x ^ x >> 31) * 0x9e3779b97f4a7c15u + 1;
  x = (x ^ x >> 29) * 0x9e3779b97f4a7c15u;
  return x ^ x >> 32;
}
