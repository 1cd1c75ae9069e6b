// The microkernel that multiplies halves, eight to a vector. It is for four lanes only.
//
// A row is its words of two halves, and then a word with their float scale: see half_rows.h. A
// panel is that of HALF_WEIGHTS, so a word of depth spans two of its rows.
//
// Each addition of halves costs as much accuracy as rounding an operand does. So a turn of the loop
// makes two sums of only four products, and gives each to the float accumulators.
#pragma once

#include "dots.h"
#include "small_types.h"
#include "tile.h"

enum { HALF_TURN_WORDS = HALF_RUN };  // two runs, of two halves to a word

#if LANES == 4 && defined(__aarch64__) && defined(__ARM_FEATURE_FP16_FML)

typedef bits halves;

// Of `vectors` times four outputs, which is one or two.
INLINE halves load_halves(const uint16_t *from, int vectors) {
  return vectors == 1 ? load_two_words(from) : load_words(from);
}

// Only the first sixteen registers have lanes of halves to multiply by.
INLINE halves half_product(halves sums, bool is_first, halves weights, halves row, int lane) {
#define BY_LANE(n)                                                                             \
  if (lane == n && is_first)                                                                   \
    __asm__ volatile("fmul %0.8h, %1.8h, %2.h[" #n "]" : "=w"(sums) : "w"(weights), "x"(row)); \
  if (lane == n && !is_first)                                                                  \
  __asm__ volatile("fmla %0.8h, %1.8h, %2.h[" #n "]" : "+w"(sums) : "w"(weights), "x"(row))
  BY_LANE(0);
  BY_LANE(1);
  BY_LANE(2);
  BY_LANE(3);
  BY_LANE(4);
  BY_LANE(5);
  BY_LANE(6);
  BY_LANE(7);
#undef BY_LANE
  return sums;
}

// A product with one widens and adds in a single instruction.
INLINE vec add_widened(vec sums, halves x, int vector) {
  bits ones = (bits){0} + 0x3c003c00;
  if (vector == 0) __asm__ volatile("fmlal %0.4s, %1.4h, %2.4h" : "+w"(sums) : "w"(x), "w"(ones));
  if (vector == 1) __asm__ volatile("fmlal2 %0.4s, %1.4h, %2.4h" : "+w"(sums) : "w"(x), "w"(ones));
  return sums;
}

#else

// The twins round to a float first, which may change the last bit of a half.
typedef struct {
  vec low, high;
} halves;

INLINE halves load_halves(const uint16_t *from, int vectors) {
  vec low = load_float16(from, 1, LANES);
  return (halves){low, vectors == 1 ? low : load_float16(from + LANES, 1, LANES)};
}

INLINE halves half_product(halves sums, bool is_first, halves weights, halves row, int lane) {
  float x = lane < LANES ? row.low[lane % LANES] : row.high[lane % LANES];
  if (is_first) sums = (halves){0};
  return (halves){vec_to_float16(sums.low + weights.low * x),
                  vec_to_float16(sums.high + weights.high * x)};
}

INLINE vec add_widened(vec sums, halves x, int vector) { return sums + (vector ? x.high : x.low); }

#endif

// For the one or two vectors of outputs from `first` on. `pitch` counts halves.
INLINE void half_turn(tile *t, int rows, int first, int vectors, const halves *x,
                      const uint16_t *weights, int64_t pitch) {
  halves sums[2][MOST_ROWS] = {0};
  UNROLL for (int i = 0; i < 2 * HALF_RUN; i++) {
    int k = i / 2 + i % 2 * HALF_RUN;  // the sums take turns, so that neither waits
    halves column = load_halves(weights + k * pitch + first * LANES, vectors);
    UNROLL for (int m = 0; m < rows; m++) {
      sums[i % 2][m] = half_product(sums[i % 2][m], i < 2, column, x[m], k);
    }
  }
  UNROLL for (int run = 0; run < 2; run++) {
    UNROLL for (int n = 0; n < vectors; n++) {
      UNROLL for (int m = 0; m < rows; m++) {
        t->acc[m][first + n] = add_widened(t->acc[m][first + n], sums[run][m], n);
      }
    }
  }
}

// As tile_accumulate, for one whole row of `depth` words, in whole turns.
INLINE void half_accumulate(tile *t, int rows, int vectors, const tile_rows *a, const float *b,
                            int64_t b_pitch, int64_t depth, prefetcher *ahead) {
  tile part;
  tile_clear(&part, rows, vectors);
  ROLLED for (int64_t k = 0; k < depth; k += HALF_TURN_WORDS) {
    UNROLL for (int i = 0; i < 4; i++) {
      if (i < ahead->count) fetch_next(ahead);
    }
    halves x[MOST_ROWS];
    UNROLL for (int m = 0; m < rows; m++) {
      x[m] = load_halves((const void *)(a->start[m] + k), 2);
    }
    UNROLL for (int n = 0; n < vectors; n += 2) {
      half_turn(&part, rows, n, (int)min(vectors - n, 2), x, (const void *)(b + k * b_pitch),
                b_pitch);
    }
  }
  UNROLL for (int m = 0; m < rows; m++) {
    UNROLL for (int n = 0; n < vectors; n++) {
      t->acc[m][n] += part.acc[m][n] * splat(a->start[m][depth]);
    }
  }
}
