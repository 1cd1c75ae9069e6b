// The register tile under every matrix product: `rows` rows of one operand, each element
// broadcast, times `vectors` vectors of the other. Both counts must be constants at the call.
#ifndef CASTIRON_TILE_H
#define CASTIRON_TILE_H

#include "vector.h"

enum { MOST_ROWS = 14, MOST_VECTORS = 5 };

typedef struct {
  vec sums[MOST_ROWS][MOST_VECTORS];
} tile;

// Where each row starts, and how far apart its elements are.
typedef struct {
  const float *start[MOST_ROWS];
  int64_t pitch[MOST_ROWS];
} tile_rows;

// Pulls the weights or inputs that come next into the cache, a little at a time, so that the wait
// for memory hides behind arithmetic: `count` requests `pitch` bytes apart for every four products.
typedef struct {
  uintptr_t next;
  int64_t count, pitch;
} prefetcher;

// The place may lie outside the array, so this is not pointer arithmetic.
INLINE uintptr_t beyond(const float *start, int64_t floats) {
  return (uintptr_t)start + 4 * (uintptr_t)floats;
}

INLINE void tile_clear(tile *t, int rows, int vectors) {
  UNROLL for (int m = 0; m < rows; m++) {
    UNROLL for (int n = 0; n < vectors; n++)
      t->sums[m][n] = splat(0);
  }
}

INLINE tile_rows even_rows(int rows, const float *first, int64_t row_pitch, int64_t pitch) {
  tile_rows a;
  UNROLL for (int m = 0; m < rows; m++)
    a.start[m] = first + m * row_pitch, a.pitch[m] = pitch;
  return a;
}

INLINE void tile_step(tile *t, int rows, int vectors, const tile_rows *a, int64_t k,
                      const float *b) {
  vec columns[MOST_VECTORS];
  UNROLL for (int n = 0; n < vectors; n++)
    columns[n] = load(b + n * LANES);
  UNROLL for (int m = 0; m < rows; m++) {
    vec element = splat(a->start[m][k * a->pitch[m]]);
    UNROLL for (int n = 0; n < vectors; n++)
      t->sums[m][n] += element * columns[n];
  }
}

// NEON multiplies by any lane of a register, so one load serves a row for four steps.
INLINE bool multiplies_by_lane(const tile_rows *a, int rows, int vectors) {
#if defined(__aarch64__) && LANES == 4
  return __builtin_constant_p(a->pitch[0]) && a->pitch[0] == 1 &&
         rows * vectors + rows + vectors <= 32;
#else
  return false;
#endif
}

INLINE void tile_steps_by_lane(tile *t, int rows, int vectors, const tile_rows *a, int64_t k,
                               const float *b, int64_t b_pitch) {
  vec elements[MOST_ROWS];
  UNROLL for (int m = 0; m < rows; m++) { elements[m] = load(a->start[m] + k); }
  UNROLL for (int i = 0; i < 4; i++) {
    UNROLL for (int n = 0; n < vectors; n++) {
      vec column = load(b + i * b_pitch + n * LANES);
      UNROLL for (int m = 0; m < rows; m++) { t->sums[m][n] += splat(elements[m][i]) * column; }
    }
  }
}

// Adds `depth` products. The k-th takes its vectors from `b + k * b_pitch`.
INLINE void tile_accumulate(tile *t, int rows, int vectors, const tile_rows *a, const float *b,
                            int64_t b_pitch, int64_t depth, prefetcher *ahead) {
  bool by_lane = multiplies_by_lane(a, rows, vectors);
  int64_t k = 0;
  ROLLED for (; k + 4 <= depth; k += 4) {
    UNROLL for (int i = 0; i < 4; i++) {
      if (i < ahead->count) {
        __builtin_prefetch((const void *)ahead->next, 0, 2);
        ahead->next += (uintptr_t)ahead->pitch;
      }
      if (!by_lane) tile_step(t, rows, vectors, a, k + i, b + (k + i) * b_pitch);
    }
    if (by_lane) tile_steps_by_lane(t, rows, vectors, a, k, b + k * b_pitch, b_pitch);
  }
  UNROLL for (int i = 0; i < 3; i++) {
    if (i < depth % 4) tile_step(t, rows, vectors, a, k + i, b + (k + i) * b_pitch);
  }
}

#endif
