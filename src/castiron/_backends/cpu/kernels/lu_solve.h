// Solves with what lu.h gives. A pivot that is out of range swaps nothing.
#pragma once

#include "triangular_solve.h"

typedef matrices lu_solve;

INLINE void lu_solve_task(const lu_solve *m, const double *factors, const double *b, double *to,
                          int64_t task) {
  int64_t rows = m->rows, columns = m->columns;
  EACH_MATRIX(at, m, task) {
    const double *a = factors + at * (rows + 1) * rows, *pivots = a + rows * rows;
    double *x = to + at * rows * columns;
    copy_doubles(x, b + at * rows * columns, rows * columns);
    for (int64_t k = 0; k < rows; k++) {
      int64_t other = (int64_t)pivots[k] - 1;
      if (within(other, rows)) swap_rows(x + k * columns, x + other * columns, columns);
    }
    substitute(a, x, rows, columns, false, true);
    substitute(a, x, rows, columns, true, false);
  }
}
