// Hand-written kernels, with a thread for each element. Every argument is 64 bits wide.
#include "gpu.h"

enum { THREADS = 32, LARGE_SHARED_BYTES = 60 << 10 };

INLINE int64_t element(void) { return (int64_t)block_index() * THREADS + thread_index(); }

KERNEL void multiply(float *to, const float *x, const float *factor, int64_t count) {
  if (element() < count) to[element()] = x[element()] * *factor;
}
EMULATOR_ENTRY(multiply, 4, (void *)a[0], (void *)a[1], (void *)a[2], a[3])

// By way of the far end of more shared memory than a kernel gets without asking.
KERNEL void add(float *to, const float *x, const float *y, int64_t count) {
  volatile float *sums = (float *)((char *)shared_memory() + LARGE_SHARED_BYTES) - THREADS;
  if (element() >= count) return;
  sums[thread_index()] = x[element()] + y[element()];
  to[element()] = sums[thread_index()];
}
EMULATOR_ENTRY(add, 4, (void *)a[0], (void *)a[1], (void *)a[2], a[3])

KERNEL void gather(float *to, const int64_t *index, const float *table, int64_t count,
                   uint64_t *fault, int64_t report) {
  if (element() >= count) return;
  int64_t at = index[element()];
  if (at < 0) atomic_minimum(fault, (uint64_t)report + 1);
  if (at >= 4) atomic_minimum(fault, (uint64_t)report + 2 + (1 << 30));
  to[element()] = at >= 0 && at < 4 ? table[at] : 0;
}
EMULATOR_ENTRY(gather, 6, (void *)a[0], (void *)a[1], (void *)a[2], a[3], (void *)a[4], a[5])

KERNEL void duplicate(char *to, const char *from, const void *unused, int64_t bytes) {
  if (element() < bytes) to[element()] = from[element()];
}
EMULATOR_ENTRY(duplicate, 4, (void *)a[0], (void *)a[1], (void *)a[2], a[3])
