// Small kernels for the emulator's tests. Those that take a `flaw` are right only where it is 0.
#define LANES 4
#include "gpu.h"

enum { NO_FLAW, NO_WAIT, SHORT_WAIT, NO_BARRIER_BEFORE, NO_BARRIER_AFTER, NO_COMMIT };
enum { TILE = 64, DEPTH = 32, PITCH = DEPTH + 8, STAGE = 2 * TILE * PITCH };

INLINE void load_stage(uint16_t *stage, const uint16_t *a, const uint16_t *b, int64_t k) {
  UNROLL for (int i = 0; i < 4; i++) {
    int row = i % 2 * 32 + thread_index() / 4, column = thread_index() % 4 * 8;
    cp_async(stage + (i / 2 * TILE + row) * PITCH + column, (i < 2 ? a : b) + row * k + column, 16,
             false);
  }
}

// c = a b', in two stages, with four warps. All sizes are multiples of the tile's.
KERNEL void gemm(const uint16_t *a, const uint16_t *b, float *c, int64_t n, int64_t k,
                 int64_t flaw) {
  const int lane = thread_index() % WARP, warp = thread_index() / WARP;
  const int64_t top = block_index() / (n / TILE) * TILE, left = block_index() % (n / TILE) * TILE;
  uint16_t *shared = shared_memory();
  float sums[8][4] = {0};
  a += top * k, b += left * k;
  load_stage(shared, a, b, k);
  cp_async_commit();
  for (int step = 0, next = DEPTH; step < k / DEPTH; step++, next += DEPTH) {
    if (next < k) load_stage(shared + (step + 1) % 2 * STAGE, a + next, b + next, k);
    if (flaw != NO_COMMIT) cp_async_commit();
    if (flaw != NO_WAIT) cp_async_wait(flaw == SHORT_WAIT ? 2 : 1);
    if (flaw != NO_BARRIER_BEFORE) barrier();
    const uint16_t *stage = shared + step % 2 * STAGE;
    UNROLL for (int at = 0; at < DEPTH; at += 16) {
      uint32_t rows[4], columns[4];
      ldmatrix(rows, stage + (warp * 16 + lane % 16) * PITCH + at + lane / 16 * 8);
      UNROLL for (int j = 0; j < 8; j += 2) {
        int row = TILE + j * 8 + lane % 8 + lane / 16 * 8;
        ldmatrix(columns, stage + row * PITCH + at + lane / 8 % 2 * 8);
        mma(sums[j], rows, columns);
        mma(sums[j + 1], rows, columns + 2);
      }
    }
    if (flaw != NO_BARRIER_AFTER) barrier();
  }
  c += (top + warp * 16 + lane / 4) * n + left + lane % 4 * 2;
  UNROLL for (int j = 0; j < 8; j++) {
    UNROLL for (int i = 0; i < 4; i++) { c[i / 2 * 8 * n + j * 8 + i % 2] = sums[j][i]; }
  }
}
EMULATOR_ENTRY(gemm, 6, (void *)a[0], (void *)a[1], (void *)a[2], a[3], a[4], a[5])

// One thread tells all others, so only some orders of warps, or of lanes, show the flaw.
KERNEL void broadcast(int32_t *results, int64_t teller, int64_t within_warp, int64_t flaw) {
  volatile int32_t *told = shared_memory();
  if (thread_index() == teller) *told = 7;
  if (!flaw && within_warp) warp_barrier();
  if (!flaw && !within_warp) barrier();
  results[block_index() * 64 + thread_index()] = *told;
}
EMULATOR_ENTRY(broadcast, 4, (void *)a[0], a[1], a[2], a[3])

KERNEL void affine(float *x, int64_t count, int64_t scale, int64_t shift) {
  int64_t i = block_index() * WARP + thread_index();
  if (i >= count) return;
  x[i] = x[i] * (float)scale + (float)shift;
}
EMULATOR_ENTRY(affine, 4, (void *)a[0], a[1], a[2], a[3])

typedef float quad __attribute__((vector_size(16)));

// Each case breaks a rule. There are 64 threads, 64 floats, and 64 bytes of shared memory.
KERNEL void misbehave(float *x, int64_t how) {
  const int thread = thread_index();
  float *shared = shared_memory();
  uint32_t words[4];
  switch (how) {
    case 0:
      x[thread + 1] = 1;
      break;
    case 1:
      x[0] = shared[thread];
      break;
    case 2:
      shared[thread % 2 - 1] = 1;
      break;
    case 3:
      x[0] = *(float *)ASSUME_ALIGNED(x + thread, 8);
      break;
    case 4:
      *(quad *)(x + thread % 2) += 1;
      break;
    case 5:
      cp_async(shared, x + 1, 16, false);
      break;
    case 6:
      cp_async(shared + 16, x, 16, false);
      break;
    case 7:
      cp_async(shared, x, 20, false);
      break;
    case 8:
      cp_async(shared, x + 64, 4, false);
      break;
    case 9:
      ldmatrix(words, shared + (thread == 9));
      break;
    case 10:
      ldmatrix(words, thread == 9 ? x : shared);
      break;
    case 11:
      if (thread < WARP) barrier();
      break;
    case 12:
      if (thread != 5) barrier();
      break;
    case 13:
      if (thread == 5) shuffle_xor(0, 1);
      break;
    case 14:
      if (thread % 2) shuffle_xor(0, 1);
      if (thread % 2 == 0) shuffle_xor(1, 1);
      break;
    case 15:
      if (thread < WARP) barrier();
      if (thread >= WARP) barrier();
      break;
  }
}
EMULATOR_ENTRY(misbehave, 2, (void *)a[0], a[1])
