// Winograd's transforms along one axis, for a kernel of three taps. Each takes `outputs` results
// from `points` products. The weights' transforms are made at compile time, from the same points.
#ifndef CASTIRON_WINOGRAD_TRANSFORMS_H
#define CASTIRON_WINOGRAD_TRANSFORMS_H

#include "vector.h"

enum { MOST_POINTS = 9, MOST_OUTPUTS = 6 };

#define ROOT_2 1.41421356f

// The input span and the number of products are equal.
INLINE int winograd_points(int outputs, int64_t stride) { return (int)stride * (outputs - 1) + 3; }

// Points 0, 1, -1 and infinity.
INLINE void spread_2_of_3(vec *v, const vec *d) {
  v[0] = d[2] - d[0], v[1] = d[2] + d[1], v[2] = d[2] - d[1], v[3] = d[3] - d[1];
}

INLINE void gather_2_of_3(vec *y, const vec *m) {
  y[0] = m[0] + m[1] + m[2], y[1] = m[1] - m[2] + m[3];
}

// Points 0, +-sqrt(2), +-1/sqrt(2) and infinity, which lose less precision than whole numbers.
INLINE void spread_4_of_3(vec *v, const vec *d) {
  vec even_far = d[4] - 0.5f * d[2], odd_far = d[3] - 0.5f * d[1];
  vec even_near = d[4] - 2.0f * d[2], odd_near = d[3] - 2.0f * d[1];
  v[0] = d[0] + d[4] - 2.5f * d[2];
  v[1] = even_far + ROOT_2 * odd_far, v[2] = even_far - ROOT_2 * odd_far;
  v[3] = even_near + ROOT_2 / 2 * odd_near, v[4] = even_near - ROOT_2 / 2 * odd_near;
  v[5] = d[1] + d[5] - 2.5f * d[3];
}

INLINE void gather_4_of_3(vec *y, const vec *m) {
  vec even_far = m[1] + m[2], odd_far = m[1] - m[2];
  vec even_near = m[3] + m[4], odd_near = m[3] - m[4];
  y[0] = m[0] + even_far + even_near;
  y[1] = ROOT_2 * odd_far + ROOT_2 / 2 * odd_near;
  y[2] = 2.0f * even_far + 0.5f * even_near;
  y[3] = 2 * ROOT_2 * odd_far + (ROOT_2 / 4 * odd_near + m[5]);
}

// With a stride of two, the outer taps form a two-tap kernel over the even inputs: points 0, 1,
// -1, 2 and infinity. The middle tap meets the odd inputs as they are.
INLINE void spread_4_strided(vec *v, const vec *d) {
  vec odd = d[6] - d[2];
  v[0] = 2.0f * (d[0] - d[4]) + odd;
  v[1] = d[6] - d[4] - 2.0f * d[2];
  v[2] = d[6] - 3.0f * d[4] + 2.0f * d[2];
  v[3] = odd;
  v[4] = d[8] - d[4] - 2.0f * odd;
  v[5] = d[1], v[6] = d[3], v[7] = d[5], v[8] = d[7];
}

INLINE void gather_4_strided(vec *y, const vec *m) {
  vec even = m[1] + m[2], odd = m[1] - m[2];
  y[0] = m[0] + even + (m[3] + m[5]);
  y[1] = 2.0f * m[3] + (odd + m[6]);
  y[2] = 4.0f * m[3] + (even + m[7]);
  y[3] = 8.0f * m[3] + (odd + m[4] + m[8]);
}

INLINE void winograd_spread(int outputs, int64_t stride, vec *v, const vec *d) {
  if (stride == 2) return spread_4_strided(v, d);
  return outputs == 2 ? spread_2_of_3(v, d) : spread_4_of_3(v, d);
}

INLINE void winograd_gather(int outputs, int64_t stride, vec *y, const vec *m) {
  if (stride == 2) return gather_4_strided(y, m);
  return outputs == 2 ? gather_2_of_3(y, m) : gather_4_of_3(y, m);
}

#endif
