// Rounds rows of floats, times a gain for each channel, into the form that int16.h multiplies.
#pragma once

#include "int16.h"
#include "small_types.h"
#include "vector_math.h"

typedef struct {
  int64_t rows, pitch, channels, rounded_pitch;
  int64_t block_rows;  // one task's
} int16_rows;

// Four sums, so that none waits for the last. Zeros fill `values` to a whole turn of this loop.
INLINE float sum_of_squares(const vec *values, int64_t vectors) {
  vec sums[4] = {0};
  ROLLED for (int64_t i = 0; i < vectors; i += 4) {
    UNROLL for (int j = 0; j < 4; j++) { sums[j] += values[i + j] * values[i + j]; }
  }
  return across_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]), vec_add);
}

// For values whose squares vanish or are not finite. Changes them to ones that can be rounded, and
// returns the factor that undoes that. An infinity becomes its sign alone.
INLINE float into_range(vec *values, int64_t vectors, float squares) {
  float factor = squares < 1 ? 0x1p90f : 0x1p-90f;
  ROLLED for (int64_t i = 0; i < vectors; i++) { values[i] *= factor; }
  if (sum_of_squares(values, vectors) < __builtin_inff()) return 1 / factor;
  ROLLED for (int64_t i = 0; i < vectors; i++) {
    values[i] = vec_from_bool(values[i] == __builtin_inff()) -
                vec_from_bool(values[i] == -__builtin_inff());
  }
  bool is_lone = squares == squares && sum_of_squares(values, vectors) == 1;
  return is_lone ? __builtin_inff() : __builtin_nanf("");
}

INLINE void round_part(float *to, const float *x, const float *gains, int64_t count) {
  vec values[INT16_PART / LANES];
  int64_t vectors = ceil_div(count, 4 * LANES) * 4, i = 0;
  TWICE for (; i < count / LANES; i++) {
    values[i] = load(x + i * LANES) * load(gains + i * LANES);
  }
  if (count % LANES) {
    values[i] =
        load_lanes(x + i * LANES, count % LANES) * load_lanes(gains + i * LANES, count % LANES);
    i++;
  }
  for (; i < vectors; i++) values[i] = splat(0);

  float squares = sum_of_squares(values, vectors), undo = 1;
  if (__builtin_expect(!(squares > 0x1p-80f && squares < __builtin_inff()), 0)) {
    undo = into_range(values, vectors, squares);
    squares = sum_of_squares(values, vectors);
  }
  float length = __builtin_sqrtf(squares), factor = length > 0 ? INT16_INPUT_LENGTH / length : 0;
  int64_t words = ceil_div(count, 2 * INT16_TURN) * INT16_TURN;
  int16_t *whole = (int16_t *)(void *)to;
  TWICE for (i = 0; i < 2 * words / LANES; i++) {
    store_int16(whole + i * LANES, 1, values[i] * factor, LANES);
  }
  if (2 * words % LANES) store_int16(whole + i * LANES, 1, values[i] * factor, 2 * words % LANES);
  to[words] = length * (1.0f / INT16_INPUT_LENGTH) * undo;
}

INLINE void int16_rows_task(const int16_rows *r, const float *x, const float *gains, float *rounded,
                            int64_t task) {
  int64_t end = min((task + 1) * r->block_rows, r->rows);
  ROLLED for (int64_t row = task * r->block_rows; row < end; row++) {
    const float *from = x + row * r->pitch;
    float *to = rounded + row * r->rounded_pitch;
    int64_t first = 0;
    ROLLED for (; first + INT16_PART <= r->channels; first += INT16_PART) {
      round_part(to, from + first, gains + first, INT16_PART);
      to += INT16_PART_WORDS + 1;
    }
    if (r->channels % INT16_PART) {
      round_part(to, from + first, gains + first, r->channels % INT16_PART);
    }
  }
}
