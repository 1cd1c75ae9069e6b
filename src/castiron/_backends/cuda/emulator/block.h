// What a kernel's twin and the emulator share: the state of the block that a core is running.
//
// One warp runs at a time, until a barrier or its end, and its lanes take turns from one collective
// to the next. A warp's lanes get fibres only at its first collective: till then they are a loop.
#pragma once

#include "fibre.h"

enum {
  EMULATED_LANES = 32,
  EMULATED_COPIES = 128,        // that a thread can have in flight
  EMULATED_REGION = 1 << 25,    // the size and alignment of a core's block and stacks
  EMULATED_POISON_BYTE = 0xff,  // a NaN in every float type
};

typedef enum {
  EMULATED_END,
  EMULATED_BARRIER,
  EMULATED_WARP_BARRIER,
  EMULATED_SHUFFLE,
  EMULATED_LDMATRIX,
  EMULATED_LDMATRIX_TRANSPOSED,
  EMULATED_MMA,
} emulated_collective;

typedef enum {
  EMULATED_MISALIGNED,
  EMULATED_NOT_SHARED,
  EMULATED_NOT_GLOBAL,
  EMULATED_BAD_OPERAND,
  EMULATED_DIVERGENT_WARP,
  EMULATED_DIVERGENT_BLOCK,
  EMULATED_ILLEGAL_ADDRESS,
  EMULATED_ILLEGAL_INSTRUCTION,
} emulated_fault;

typedef struct {
  char bytes[16];
  void *to;
  uint32_t group;
} emulated_copy;

typedef struct __attribute__((aligned(64))) emulated_thread {
  fibre fibre;
  struct emulated_thread *next;  // the lanes of a warp form a ring
  int index, lane;
  uint32_t started, landed, committed;  // counts of its copies, and of their groups
  emulated_copy copies[EMULATED_COPIES];
} emulated_thread;

typedef struct emulated_block {
  emulated_thread *current, *first;  // the lane that runs, and the one that began its warp
  int index;
  int missing;  // lanes that have yet to reach the collective
  bool has_fibres;
  uint32_t shared_bytes;
  char *shared;
  const int64_t *arguments;
  // The last lane to arrive calls this, and it does the work of the whole warp.
  void (*complete)(struct emulated_block *, emulated_collective);
  __attribute__((noreturn)) void (*fault)(emulated_fault, const char *site);

  // Each lane's place in the source, and its operands and results.
  __attribute__((aligned(64))) const char *sites[EMULATED_LANES];
  const void *rows[EMULATED_LANES];
  uint32_t given[EMULATED_LANES], sources[EMULATED_LANES], shuffled[EMULATED_LANES];
  uint32_t matrices[4][EMULATED_LANES];
  uint16_t a[EMULATED_LANES][8], b[EMULATED_LANES][4];
  float c[2][EMULATED_LANES][2];
} emulated_block;

// A twin exports one for each kernel, as `emulated_` and the kernel's name.
typedef struct {
  void (*body)(void);
  uint32_t argument_count;
} emulated_kernel;

// A fibre's stack tells it its block, so twins need no thread-local storage.
INLINE emulated_block *this_block(void) {
  return (emulated_block *)((uintptr_t)__builtin_frame_address(0) & -(uintptr_t)EMULATED_REGION);
}

// Whether `bytes` at `pointer` lie in the launch's shared memory.
INLINE bool is_shared(const emulated_block *block, const void *pointer, uint32_t bytes) {
  uintptr_t offset = (uintptr_t)pointer - (uintptr_t)block->shared;
  return offset < block->shared_bytes && offset + bytes <= block->shared_bytes;
}
