// Forward and back substitution. Only the one triangle is read.
#pragma once

#include "matrices.h"

typedef matrices triangular_solve;

INLINE void substitute(const double *a, double *x, int64_t rows, int64_t columns, bool is_upper,
                       bool has_unit_diagonal) {
  BY_STEPS for (int64_t step = 0; step < rows; step++) {
    int64_t i = is_upper ? rows - 1 - step : step, first = is_upper ? i + 1 : 0;
    for (int64_t k = first; k < first + step; k++) {
      add_multiple(x + i * columns, -a[i * rows + k], x + k * columns, columns);
    }
    for (int64_t j = 0; j < columns && !has_unit_diagonal; j++)
      x[i * columns + j] /= a[i * rows + i];
  }
}

INLINE void triangular_solve_task(const triangular_solve *m, const double *a, const double *b,
                                  double *x, int64_t task) {
  int64_t size = m->rows * m->columns;
  EACH_MATRIX(at, m, task) {
    copy_doubles(x + at * size, b + at * size, size);
    substitute(a + at * m->rows * m->rows, x + at * size, m->rows, m->columns, m->variant, false);
  }
}
