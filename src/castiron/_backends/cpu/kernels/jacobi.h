// What eigh.h and svd.h share: plane rotations, and rows that end in a vector and its value.
#pragma once

#include "matrices.h"

enum { MOST_SWEEPS = 60 };  // convergence is quadratic, so about ten are enough at any size

#define EACH_PAIR(p, q, n)          \
  for (int64_t p = 0; p < (n); p++) \
    for (int64_t q = p + 1; q < (n); q++)

typedef struct {
  double cosine, sine, tangent;
} rotation;

// The smaller of those that make [first, between; between, second] diagonal.
INLINE rotation diagonalising(double first, double between, double second) {
  double half_gap = (second - first) / 2;
  double root = real_sqrt(half_gap * half_gap + between * between);
  double tangent = between / (half_gap + real_copysign(root, half_gap));
  double cosine = 1 / real_sqrt(1 + tangent * tangent);
  return (rotation){cosine, cosine * tangent, tangent};
}

INLINE void rotate_rows(rotation by, double *restrict a, double *restrict b, int64_t length) {
  for (int64_t i = 0; i < length; i++) {
    double x = a[i], y = b[i];
    a[i] = by.cosine * x - by.sine * y;
    b[i] = by.sine * x + by.cosine * y;
  }
}

// By their last elements.
INLINE void order_rows(double *a, int64_t rows, int64_t width, bool descending) {
  const double *values = a + width - 1;
  for (int64_t i = 0; i + 1 < rows; i++) {
    int64_t best = i;
    for (int64_t j = i + 1; j < rows; j++) {
      double lead = values[j * width] - values[best * width];
      if (descending ? lead > 0 : lead < 0) best = j;
    }
    swap_rows(a + i * width, a + best * width, width);
  }
}

// That of the first element that is about as large as any.
INLINE double leading_sign(const double *vector, int64_t length) {
  double least = LEADING_PERCENT / 100.0 * peak_of(vector, length, 1), sign = 1;
  for (int64_t i = length - 1; i >= 0; i--) {
    if (real_abs(vector[i]) >= least) sign = real_copysign(1, vector[i]);
  }
  return sign;
}
