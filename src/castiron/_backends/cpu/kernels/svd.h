// The singular value decomposition, by one-sided Jacobi rotations. They make the matrix's rows
// orthogonal, and turn an identity beside it into the left vectors.
#pragma once

#include "jacobi.h"

typedef matrices svd;

// A row this much shorter than the matrix's largest element has no direction.
#define NEGLIGIBLE_ROW 0x1p-200

// Returns whether it rotated anything. It never does for NaN.
INLINE bool sweep_rows(double *a, int64_t rows, int64_t columns, int64_t width) {
  bool has_rotated = false;
  EACH_PAIR(p, q, rows) {
    double *x = a + p * width, *y = a + q * width, first = 0, between = 0, second = 0;
    for (int64_t i = 0; i < columns; i++) {
      first += x[i] * x[i], between += x[i] * y[i], second += y[i] * y[i];
    }
    if (real_minimum(first, second) < NEGLIGIBLE_ROW * NEGLIGIBLE_ROW) continue;
    if (!(between * between > 0x1p-102 * (double)columns * first * second)) continue;
    rotate_rows(diagonalising(first, between, second), x, y, width - 1);
    has_rotated = true;
  }
  return has_rotated;
}

// Makes row `own` orthogonal to the unit rows before it, from the axis that they cover least.
INLINE void complete_basis(double *a, int64_t own, int64_t columns, int64_t width) {
  double *row = a + own * width, least = 2;
  int64_t axis = 0;
  for (int64_t i = 0; i < columns; i++) {
    double covered = 0;
    for (int64_t j = 0; j < own; j++) covered += a[j * width + i] * a[j * width + i];
    if (covered < least) least = covered, axis = i;
  }
  fill_doubles(row, 0, columns);
  row[axis] = 1;
  for (int64_t j = 0; j < own; j++) add_multiple(row, -a[j * width + axis], a + j * width, columns);
}

INLINE void svd_task(const svd *m, const double *from, double *to, int64_t task) {
  int64_t rows = m->rows, columns = m->columns, width = columns + rows + 1;
  EACH_MATRIX(at, m, task) {
    const double *given = from + at * rows * columns;
    double *a = to + at * rows * width, peak = peak_of(given, rows * columns, 1);
    for (int64_t i = 0; i < rows; i++) {
      double *row = a + i * width;
      for (int64_t j = 0; j < columns; j++) row[j] = peak == 0 ? 0 : given[i * columns + j] / peak;
      for (int64_t j = 0; j < rows; j++) row[columns + j] = i == j;
    }
    for (int sweep = 0; sweep < MOST_SWEEPS && sweep_rows(a, rows, columns, width);) sweep++;
    for (double *row = a; row < a + rows * width; row += width) {
      row[width - 1] = real_sqrt(dot_rows(row, row, columns));
    }
    order_rows(a, rows, width, true);
    for (int64_t i = 0; i < rows; i++) {
      double *row = a + i * width, length = row[width - 1];
      row[width - 1] *= peak;
      if (length <= NEGLIGIBLE_ROW) {
        complete_basis(a, i, columns, width);
        length = real_sqrt(dot_rows(row, row, columns));
      }
      double sign = leading_sign(row + columns, rows);
      scale_row(row, sign / length, columns);
      scale_row(row + columns, sign, rows);
    }
  }
}
