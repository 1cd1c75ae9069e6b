// QR by Householder reflectors, with LAPACK's signs.
#pragma once

#include "reflect.h"

typedef matrices householder;

// Turns a column into its length and the reflector that gives that. Returns the reflector's factor.
INLINE double make_reflector(double *x, int64_t pitch, int64_t length) {
  double peak = peak_of(x + pitch, length - 1, pitch), first = x[0], squares = 0;
  if (peak == 0) return 0;
  peak = real_maximum(peak, real_abs(first));
  for (int64_t i = 0; i < length; i++) squares += (x[i * pitch] / peak) * (x[i * pitch] / peak);
  x[0] = -real_copysign(peak * real_sqrt(squares), first);
  for (int64_t i = 1; i < length; i++) x[i * pitch] /= first - x[0];
  return (x[0] - first) / x[0];
}

INLINE void householder_task(const householder *m, const double *from, double *to, int64_t task) {
  int64_t rows = m->rows, columns = m->columns, size = rows * columns;
  EACH_MATRIX(at, m, task) {
    double *a = to + at * (size + columns), *factors = a + size;
    copy_doubles(a, from + at * size, size);
    fill_doubles(factors, 0, columns);
    for (int64_t k = 0; k < min(rows, columns); k++) {
      double *v = a + k * columns + k;
      factors[k] = make_reflector(v, columns, rows - k);
      for (int64_t j = 1; j < columns - k; j++) {
        reflect_column(v, columns, factors[k], v + j, columns, rows - k);
      }
    }
  }
}
