// Rounds rows of floats into the form that half_sums.h multiplies. Each row is scaled by a power of
// two, to be as large as it can without a sum of halves overflowing.
#pragma once

#include "small_types.h"
#include "vector_math.h"

typedef struct {
  int64_t rows, pitch, channels, rounded_pitch;
  int64_t block_rows;  // one task's
  int top;             // no half is larger than two to this power
} half_rows;

INLINE vec larger_finite(vec top, vec size) {
  return vec_where(((mask)size > (mask)top) & ((mask)size < 0x7f800000), size, top);
}

INLINE float two_to_the(int64_t exponent) { return float_of((uint32_t)(127 + exponent) << 23); }

// A NaN or an infinity stays what it is.
INLINE void round_to_halves(const half_rows *r, float *to, const float *x) {
  vec tops[2] = {0};
  ROLLED for (int64_t i = 0; i < r->channels; i += 2 * LANES) {
    UNROLL for (int j = 0; j < 2; j++) {
      tops[j] = larger_finite(tops[j], vec_abs(load(x + i + j * LANES)));
    }
  }
  float largest = across_lanes(larger_finite(tops[0], tops[1]), larger_finite);
  int64_t shift = min(r->top + 126 - (int64_t)(bits_of(largest) >> 23), 126);
  TWICE for (int64_t i = 0; i < r->channels; i += LANES) {
    store_float16((uint16_t *)(void *)to + i, 1, load(x + i) * two_to_the(shift), LANES);
  }
  to[r->channels / 2] = two_to_the(-shift);
}

INLINE void half_rows_task(const half_rows *r, const float *x, float *rounded, int64_t task) {
  int64_t end = min((task + 1) * r->block_rows, r->rows);
  ROLLED for (int64_t row = task * r->block_rows; row < end; row++) {
    round_to_halves(r, rounded + row * r->rounded_pitch, x + row * r->pitch);
  }
}
