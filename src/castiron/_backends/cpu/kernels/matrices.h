// What the factorisations and solves share. _ir/matrices.py says what each takes and gives.
//
// Matrices are doubles, dense and row-major. A task takes a few of them, one after another. The
// algorithms are unblocked, which suits small matrices, whose sizes fold into the code.
#pragma once

#include "scalar_math.h"

typedef struct {
  int64_t count, per_task;
  int64_t rows, columns;  // of the last operand
  int64_t depth;          // the columns of the first
  bool variant;
} matrices;

// Unrolls a small matrix's steps whole, so that the loops inside them get constant bounds.
#ifdef __clang__
#define BY_STEPS _Pragma("clang loop unroll_count(4)")
#else
#define BY_STEPS
#endif

#define EACH_MATRIX(at, m, task)                                                                \
  for (int64_t at = (task) * (m)->per_task; at < min(((task) + 1) * (m)->per_task, (m)->count); \
       at++)

INLINE void copy_doubles(double *to, const double *from, int64_t length) {
  for (int64_t i = 0; i < length; i++) to[i] = from[i];
}

INLINE void fill_doubles(double *to, double value, int64_t length) {
  for (int64_t i = 0; i < length; i++) to[i] = value;
}

// They may be one row.
INLINE void swap_rows(double *a, double *b, int64_t length) {
  for (int64_t i = 0; i < length; i++) {
    double kept = a[i];
    a[i] = b[i], b[i] = kept;
  }
}

INLINE void scale_row(double *row, double factor, int64_t length) {
  for (int64_t i = 0; i < length; i++) row[i] *= factor;
}

INLINE void add_multiple(double *restrict to, double factor, const double *restrict from,
                         int64_t length) {
  for (int64_t i = 0; i < length; i++) to[i] += factor * from[i];
}

INLINE double dot_rows(const double *a, const double *b, int64_t length) {
  double sum = 0;
  for (int64_t i = 0; i < length; i++) sum += a[i] * b[i];
  return sum;
}

// The largest magnitude, or NaN. Numbers that are divided by it can be squared safely.
INLINE double peak_of(const double *x, int64_t length, int64_t pitch) {
  double peak = 0;
  for (int64_t i = 0; i < length; i++) peak = real_maximum(peak, real_abs(x[i * pitch]));
  return peak;
}
