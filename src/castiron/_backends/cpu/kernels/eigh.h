// Eigenvalues and eigenvectors of symmetric matrices, by cyclic Jacobi rotations.
#pragma once

#include "jacobi.h"

typedef matrices eigh;

// Returns whether it rotated anything. It never does for NaN.
INLINE bool sweep_symmetric(double *a, double *vectors, int64_t n) {
  bool has_rotated = false;
  EACH_PAIR(p, q, n) {
    double first = a[p * n + p], between = a[p * n + q], second = a[q * n + q];
    if (!(between * between > 0x1p-106 * real_abs(first * second) + 0x1p-400)) continue;
    rotation by = diagonalising(first, between, second);
    rotate_rows(by, a + p * n, a + q * n, n);
    rotate_rows(by, vectors + p * (n + 1), vectors + q * (n + 1), n);
    a[p * n + p] = first - by.tangent * between;
    a[q * n + q] = second + by.tangent * between;
    a[p * n + q] = a[q * n + p] = 0;
    for (int64_t i = 0; i < n; i++) a[i * n + p] = a[p * n + i], a[i * n + q] = a[q * n + i];
    has_rotated = true;
  }
  return has_rotated;
}

INLINE void eigh_task(const eigh *m, const double *from, double *to, void *scratch,
                      int64_t previous_task, int64_t task) {
  int64_t n = m->rows, width = n + 1;
  double *a = scratch;
  EACH_MATRIX(at, m, task) {
    double *rows = to + at * n * width, peak = peak_of(from + at * n * n, n * n, 1);
    for (int64_t i = 0; i < n * n; i++) a[i] = peak == 0 ? 0 : from[at * n * n + i] / peak;
    fill_doubles(rows, 0, n * width);
    for (int64_t i = 0; i < n; i++) rows[i * width + i] = 1;
    for (int sweep = 0; sweep < MOST_SWEEPS && sweep_symmetric(a, rows, n);) sweep++;
    for (int64_t i = 0; i < n; i++) {
      double *row = rows + i * width;
      scale_row(row, leading_sign(row, n), n);
      row[n] = a[i * n + i] * peak;
    }
    order_rows(rows, n, width, false);
  }
}
