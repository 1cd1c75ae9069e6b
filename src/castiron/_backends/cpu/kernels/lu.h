// Gaussian elimination with partial pivoting. A column with no pivot is passed over, as in LAPACK.
#pragma once

#include "matrices.h"

typedef matrices lu;

INLINE void eliminate(double *a, int64_t rows, int64_t columns, double *pivots) {
  BY_STEPS for (int64_t k = 0; k < min(rows, columns); k++) {
    int64_t best = k;
    double peak = real_abs(a[k * columns + k]);
    for (int64_t i = k + 1; i < rows; i++) {
      double size = real_abs(a[i * columns + k]);
      best += (size > peak) * (i - best);  // no branch could be predicted
      peak = size > peak ? size : peak;
    }
    pivots[k] = (double)(best + 1);
    double *top = a + k * columns;
    if (k + 1 == rows || peak == 0) continue;
    swap_rows(top, a + best * columns, columns);
    for (int64_t i = k + 1; i < rows; i++) {
      double *row = a + i * columns;
      row[k] /= top[k];  // a reciprocal would hide that two rows are equal
      add_multiple(row + k + 1, -row[k], top + k + 1, columns - k - 1);
    }
  }
}

INLINE void lu_task(const lu *m, const double *from, double *to, int64_t task) {
  int64_t size = m->rows * m->columns;
  EACH_MATRIX(at, m, task) {
    double *a = to + at * (size + m->columns);
    copy_doubles(a, from + at * size, size);
    fill_doubles(a + size, 0, m->columns);
    eliminate(a, m->rows, m->columns, a + size);
  }
}
