// A kernel for each primitive of gpu.h. None knows a fragment's layout: primitives.py does.
#define LANES 4
#include "gpu.h"
#include "scalar_math.h"

// Each thread gives what the block's opposite thread put at the far end of shared memory.
KERNEL void block_exchange(int32_t *results, int64_t threads, int64_t shared_words) {
  int32_t *words = (int32_t *)shared_memory() + shared_words - threads;
  words[thread_index()] = block_index() * 1000 + thread_index();
  barrier();
  results[block_index() * threads + thread_index()] = words[threads - 1 - thread_index()];
}
EMULATOR_ENTRY(block_exchange, 3, (void *)a[0], a[1], a[2])

KERNEL void warp_exchange(uint32_t *values) {
  uint32_t *words = shared_memory();
  words[thread_index()] = values[thread_index()];
  warp_barrier();
  values[thread_index()] = words[thread_index() ^ (WARP - 1)];
}
EMULATOR_ENTRY(warp_exchange, 1, (void *)a[0])

KERNEL void shuffles(const uint32_t *values, uint32_t *results) {
  ROLLED for (int lanes = 0; lanes < WARP; lanes++) {
    results[thread_index() * WARP + lanes] = shuffle_xor(values[thread_index()], lanes);
  }
}
EMULATOR_ENTRY(shuffles, 2, (void *)a[0], (void *)a[1])

// Four groups of one copy. Each is read as soon as a wait must have let it land.
KERNEL void copies(const char *from, const int32_t *sizes, char *results) {
  char *shared = shared_memory();
  __builtin_memset(shared + thread_index() * 64, 0x55, 64);
  barrier();
  UNROLL for (int group = 0; group < 4; group++) {
    int chunk = thread_index() * 4 + group;
    cp_async(shared + chunk * 16, from + chunk * 16, sizes[chunk], group % 2);
    cp_async_commit();
  }
  UNROLL for (int group = 0; group < 4; group++) {
    int chunk = thread_index() * 4 + group;
    cp_async_wait(3 - group);
    __builtin_memcpy(results + chunk * 16, shared + chunk * 16, 16);
  }
}
EMULATOR_ENTRY(copies, 3, (void *)a[0], (void *)a[1], (void *)a[2])

KERNEL void load_matrices(const uint16_t *rows, const int32_t *chosen, uint32_t *plain,
                          uint32_t *transposed) {
  uint16_t *shared = shared_memory();
  const int thread = thread_index();
  __builtin_memcpy(shared + thread * 8, rows + thread * 8, 16);
  barrier();
  ldmatrix(plain + thread * 4, shared + chosen[thread] * 8);
  ldmatrix_transposed(transposed + thread * 4, shared + chosen[thread] * 8);
}
EMULATOR_ENTRY(load_matrices, 4, (void *)a[0], (void *)a[1], (void *)a[2], (void *)a[3])

KERNEL void multiply(const uint32_t *a, const uint32_t *b, float *c) {
  mma(c + thread_index() * 4, a + thread_index() * 4, b + thread_index() * 2);
}
EMULATOR_ENTRY(multiply, 3, (void *)a[0], (void *)a[1], (void *)a[2])

KERNEL void increments(uint32_t *counter, uint32_t *olds, int64_t last) {
  olds[block_index() * WARP + thread_index()] = atomic_increment(counter, (uint32_t)last);
}
EMULATOR_ENTRY(increments, 3, (void *)a[0], (void *)a[1], a[2])

KERNEL void least(uint64_t *place, const uint64_t *values) {
  atomic_minimum(place, values[block_index() * WARP + thread_index()]);
}
EMULATOR_ENTRY(least, 2, (void *)a[0], (void *)a[1])

// As in split-K: each block publishes four floats a thread, and the last to finish adds them up.
KERNEL void last_block_sums(const float *terms, float *published, uint32_t *counter, float *sums,
                            int64_t blocks) {
  const int mine = thread_index() * 4, row = WARP * 4;
  for (int i = mine; i < mine + 4; i++) {
    published[block_index() * row + i] = terms[block_index() * row + i];
  }
  memory_fence();
  barrier();
  uint32_t *earlier = shared_memory();
  if (thread_index() == 0) *earlier = atomic_increment(counter, (uint32_t)blocks - 1);
  barrier();
  if (*earlier != blocks - 1) return;
  memory_fence();
  for (int block = 0; block < blocks; block++) {
    float four[4];
    load_coherent(four, published + block * row + mine);
    for (int i = 0; i < 4; i++) sums[mine + i] += four[i];
  }
}
EMULATOR_ENTRY(last_block_sums, 5, (void *)a[0], (void *)a[1], (void *)a[2], (void *)a[3], a[4])

KERNEL void approximations(const float *x, float *powers, float *reciprocals) {
  const int i = block_index() * WARP + thread_index();
  powers[i] = approximate_exp2(x[i]);
  reciprocals[i] = approximate_reciprocal(x[i]);
}
EMULATOR_ENTRY(approximations, 3, (void *)a[0], (void *)a[1], (void *)a[2])

KERNEL void conversions(const uint16_t *halves, const float *floats, float *widened,
                        uint16_t *rounded) {
  const int i = block_index() * WARP + thread_index();
  widened[i] = from_float16(halves[i]);
  rounded[i] = to_float16(floats[i]);
}
EMULATOR_ENTRY(conversions, 4, (void *)a[0], (void *)a[1], (void *)a[2], (void *)a[3])

KERNEL void arithmetic(const float *x, const float *y, float *quotients, float *roots) {
  const int i = block_index() * WARP + thread_index();
  quotients[i] = x[i] / y[i];
  roots[i] = __builtin_sqrtf(x[i]);
}
EMULATOR_ENTRY(arithmetic, 4, (void *)a[0], (void *)a[1], (void *)a[2], (void *)a[3])

// From each of the libraries that are linked in: Zig's two, and musl.
KERNEL void scalar_maths(const double *x, double *results) {
  const double value = x[thread_index()];
  results += thread_index() * 4;
  results[0] = real_sin(value);
  results[1] = real_cosh(real_log(value));
  results[2] = real_pow(value, 0.3);
  results[3] = real_atan2(value, -2);
}
EMULATOR_ENTRY(scalar_maths, 2, (void *)a[0], (void *)a[1])
