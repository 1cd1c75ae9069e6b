// Applies the Householder reflectors that householder.h gives: each is I - factor v v', where v is
// a 1 on the diagonal and the column below it.
#pragma once

#include "matrices.h"

typedef matrices reflect;

// Reflects a column `x` of `length` elements. `v` is the reflector's place on the diagonal.
INLINE void reflect_column(const double *v, int64_t v_pitch, double factor, double *x,
                           int64_t x_pitch, int64_t length) {
  if (factor == 0) return;
  double along = x[0];
  for (int64_t i = 1; i < length; i++) along += v[i * v_pitch] * x[i * x_pitch];
  along *= factor;
  x[0] -= along;
  for (int64_t i = 1; i < length; i++) x[i * x_pitch] -= along * v[i * v_pitch];
}

INLINE void reflect_task(const reflect *m, const double *reflectors, const double *b, double *to,
                         int64_t task) {
  int64_t rows = m->rows, columns = m->columns, depth = m->depth, steps = min(rows, depth);
  EACH_MATRIX(at, m, task) {
    const double *a = reflectors + at * (rows + 1) * depth, *factors = a + rows * depth;
    double *x = to + at * rows * columns;
    copy_doubles(x, b + at * rows * columns, rows * columns);
    for (int64_t step = 0; step < steps; step++) {
      int64_t k = m->variant ? step : steps - 1 - step;
      for (int64_t j = 0; j < columns; j++) {
        reflect_column(a + k * depth + k, depth, factors[k], x + k * columns + j, columns,
                       rows - k);
      }
    }
  }
}
