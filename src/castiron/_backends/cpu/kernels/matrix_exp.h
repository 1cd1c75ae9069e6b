// The matrix exponential: a Taylor series of the matrix halved until it is small, then squared.
#pragma once

#include "matrices.h"

typedef matrices matrix_exp;

enum { TAYLOR_TERMS = 14 };  // enough for a double at a norm of 1/2

// Sets x to factor * left * x. `left` may be x.
INLINE void multiply_into(double *x, double factor, const double *left, double *spare, int64_t n) {
  fill_doubles(spare, 0, n * n);
  for (int64_t i = 0; i < n; i++) {
    for (int64_t k = 0; k < n; k++) add_multiple(spare + i * n, left[i * n + k], x + k * n, n);
  }
  for (int64_t i = 0; i < n * n; i++) x[i] = factor * spare[i];
}

INLINE void matrix_exp_task(const matrix_exp *m, const double *from, double *to, void *scratch,
                            int64_t previous_task, int64_t task) {
  int64_t n = m->rows;
  EACH_MATRIX(at, m, task) {
    const double *a = from + at * n * n;
    double *x = to + at * n * n, norm = peak_of(a, n * n, 1) * (double)n, scale = 1;
    bool is_finite = norm < __builtin_inf();
    int64_t squarings = 0;
    for (; is_finite && norm * scale > 0.5; squarings++) scale /= 2;
    fill_doubles(x, is_finite ? 0 : __builtin_nan(""), n * n);
    for (int64_t term = TAYLOR_TERMS; term >= 0; term--) {
      if (term < TAYLOR_TERMS) multiply_into(x, scale / (double)(term + 1), a, scratch, n);
      for (int64_t i = 0; i < n; i++) x[i * n + i] += 1;
    }
    for (; squarings > 0; squarings--) multiply_into(x, 1, x, scratch, n);
  }
}
