// The register tile under every GEMM: `rows` rows of one operand, each element
// broadcast, times `vectors` vectors of the other. Both counts must be constants at the call.
#pragma once

#include "vector.h"

enum { MOST_ROWS = 16, MOST_VECTORS = 5 };

typedef struct {
  vec acc[MOST_ROWS][MOST_VECTORS];  // the accumulators
} tile;

// Where each row starts, and how far apart its elements are.
typedef struct {
  const float *start[MOST_ROWS];
  int64_t pitch[MOST_ROWS];
  int64_t apart;  // from each start to the next, or 0 if that varies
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

// Keeps a pointer that walks in a register of its own. On Intel, an address with an index splits a
// multiplication from memory into two operations.
INLINE const float *unindexed(const float *pointer) {
#ifdef __AVX512F__
  __asm__("" : "+r"(pointer));
#endif
  return pointer;
}

INLINE void fetch_next(prefetcher *ahead) {
  __builtin_prefetch((const void *)ahead->next, 0, 2);
  ahead->next += (uintptr_t)ahead->pitch;
}

INLINE void tile_clear(tile *t, int rows, int vectors) {
  UNROLL for (int m = 0; m < rows; m++) {
    UNROLL for (int n = 0; n < vectors; n++)
      t->acc[m][n] = splat(0);
  }
}

INLINE tile_rows even_rows(int rows, const float *first, int64_t row_pitch, int64_t pitch) {
  tile_rows a = {.apart = row_pitch};
  UNROLL for (int m = 0; m < rows; m++)
    a.start[m] = first + m * row_pitch, a.pitch[m] = pitch;
  return a;
}

// The same rows from their k-th elements on. With one vector, each is an operand from memory.
INLINE tile_rows rows_from(const tile_rows *a, int rows, int vectors, int64_t k) {
  if (vectors == 1 && __builtin_constant_p(a->apart) && a->apart) {
    return even_rows(rows, unindexed(a->start[0] + k * a->pitch[0]), a->apart, a->pitch[0]);
  }
  tile_rows later = *a;
  UNROLL for (int m = 0; m < rows; m++) { later.start[m] += k * a->pitch[m]; }
  return later;
}

// A vector that is a whole cache line is used up faster than the core fetches lines by itself.
INLINE void pull_into_l1(const float *b, int64_t b_pitch, int vectors) {
  enum { LINES_AHEAD = 36 };
  if (LANES < 16 || vectors == 1) return;
  UNROLL for (int n = 0; n < vectors; n++) {
    __builtin_prefetch((const void *)beyond(b, LINES_AHEAD / vectors * b_pitch + n * LANES), 0, 3);
  }
}

INLINE vec add_product(vec sums, vec a, vec b) {
#ifdef ARMV7_NEON
  // Volatile, since compilers would move all of a loop's loads before it, and spill the sums.
  __asm__ volatile("vmla.f32 %q0, %q1, %q2" : "+w"(sums) : "w"(a), "w"(b));
  return sums;
#else
  return sums + a * b;
#endif
}

INLINE void tile_step(tile *t, int rows, int vectors, const tile_rows *a, int64_t k,
                      const float *b) {
  vec columns[MOST_VECTORS];
  UNROLL for (int n = 0; n < vectors; n++)
    columns[n] = load(b + n * LANES);
  UNROLL for (int m = 0; m < rows; m++) {
    vec element = splat(a->start[m][k * a->pitch[m]]);
    UNROLL for (int n = 0; n < vectors; n++)
      t->acc[m][n] = add_product(t->acc[m][n], element, columns[n]);
  }
}

// NEON multiplies by any lane of a register, so one load serves a row for four steps.
INLINE bool multiplies_by_lane(const tile_rows *a, int rows, int vectors) {
#if defined(__aarch64__) && LANES == 4
  int registers = 32;
#elif defined(ARMV7_NEON)
  int registers = rows <= 6 ? 16 : 0;  // only the first eight have lanes to multiply by
#else
  int registers = 0;
#endif
  return __builtin_constant_p(a->pitch[0]) && a->pitch[0] == 1 &&
         rows * vectors + rows + vectors <= registers;
}

INLINE vec add_product_by_lane(vec sums, vec column, vec elements, int lane) {
#ifdef ARMV7_NEON
  // Compilers would copy the lane into a register of its own, or multiply and add apart.
#define VMLA(operand) \
  __asm__ volatile("vmla.f32 %q0, %q1, " operand : "+w"(sums) : "w"(column), "t"(elements))
  if (lane == 0) VMLA("%e2[0]");
  if (lane == 1) VMLA("%e2[1]");
  if (lane == 2) VMLA("%f2[0]");
  if (lane == 3) VMLA("%f2[1]");
#undef VMLA
  return sums;
#else
  return sums + splat(elements[lane]) * column;
#endif
}

INLINE void tile_steps_by_lane(tile *t, int rows, int vectors, const tile_rows *a, int64_t k,
                               const float *b, int64_t b_pitch) {
  vec elements[MOST_ROWS];
  UNROLL for (int m = 0; m < rows; m++) { elements[m] = load(a->start[m] + k); }
  UNROLL for (int i = 0; i < 4; i++) {
    UNROLL for (int n = 0; n < vectors; n++) {
      vec column = load(b + i * b_pitch + n * LANES);
      UNROLL for (int m = 0; m < rows; m++) {
        t->acc[m][n] = add_product_by_lane(t->acc[m][n], column, elements[m], i);
      }
    }
  }
}

// A WebAssembly engine allocates the registers, and V8 may put all of a loop's loads before its
// arithmetic. So a turn of a loop takes a single step, and its pointers walk.
#ifdef __wasm__
enum { TAKES_SINGLE_STEPS = true };
#else
enum { TAKES_SINGLE_STEPS = false };
#endif

INLINE void walk_rows(tile_rows *a, int rows, int64_t steps) {
  bool is_even = __builtin_constant_p(a->apart) && a->apart;
  UNROLL for (int m = 0; m < rows; m++) {
    a->start[m] =
        is_even && m ? a->start[0] + m * a->apart : opaque(a->start[m] + steps * a->pitch[m]);
  }
}

// Adds `depth` products. The k-th takes its vectors from `b + k * b_pitch`.
INLINE void tile_accumulate(tile *t, int rows, int vectors, const tile_rows *a, const float *b,
                            int64_t b_pitch, int64_t depth, prefetcher *ahead) {
  if (TAKES_SINGLE_STEPS) {
    tile_rows next = *a;
    walk_rows(&next, rows, 0), b = opaque(b);
    ROLLED for (int32_t left = (int32_t)depth; left > 0; left--) {
      tile_step(t, rows, vectors, &next, 0, b);
      walk_rows(&next, rows, 1), b = opaque(b + b_pitch);
    }
    return;
  }
  bool by_lane = multiplies_by_lane(a, rows, vectors);
  int64_t k = 0;
  ROLLED for (; k + 4 <= depth; k += 4) {
    tile_rows next = rows_from(a, rows, vectors, k);
    UNROLL for (int i = 0; i < 4; i++) {
      if (i < ahead->count) fetch_next(ahead);
      pull_into_l1(b + (k + i) * b_pitch, b_pitch, vectors);
      if (!by_lane) tile_step(t, rows, vectors, &next, i, b + (k + i) * b_pitch);
    }
    if (by_lane) tile_steps_by_lane(t, rows, vectors, a, k, b + k * b_pitch, b_pitch);
  }
  UNROLL for (int i = 0; i < 3; i++) {
    if (i < depth % 4) tile_step(t, rows, vectors, a, k + i, b + (k + i) * b_pitch);
  }
}
