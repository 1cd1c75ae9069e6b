// Cholesky's factor, a row at a time. It stops at a pivot that is not positive, and leaves that.
#pragma once

#include "matrices.h"

typedef matrices cholesky;

INLINE void factor_rows(const double *a, double *lower, int64_t n) {
  for (int64_t i = 0; i < n; i++) {
    double *row = lower + i * n;
    for (int64_t j = 0; j < i; j++) {
      row[j] = (a[i * n + j] - dot_rows(row, lower + j * n, j)) / lower[j * n + j];
    }
    row[i] = a[i * n + i] - dot_rows(row, row, i);
    if (!(row[i] > 0)) return;
    row[i] = real_sqrt(row[i]);
  }
}

INLINE void cholesky_task(const cholesky *m, const double *from, double *to, int64_t task) {
  int64_t size = m->rows * m->rows;
  EACH_MATRIX(at, m, task) {
    fill_doubles(to + at * size, 0, size);
    factor_rows(from + at * size, to + at * size, m->rows);
  }
}
