// Winograd's transforms along one axis. The input transform turns as many inputs as there are
// points into factors, and the output transform turns the products into outputs: the fewer taps,
// the more outputs. The filter transform meets the same points in the same order.
#pragma once

#include "vector.h"

enum { MOST_POINTS = 9, MOST_OUTPUTS = 7 };

#define ROOT_2 1.41421356f

// At 0, +-1 and infinity.
INLINE void input_transform_4(vec *v, const vec *d) {
  v[0] = d[2] - d[0], v[1] = d[2] + d[1], v[2] = d[2] - d[1], v[3] = d[3] - d[1];
}

// At 0, +-sqrt(2), +-1/sqrt(2) and infinity, which lose less precision than whole numbers.
INLINE void input_transform_6(vec *v, const vec *d) {
  vec even_far = d[4] - 0.5f * d[2], odd_far = d[3] - 0.5f * d[1];
  vec even_near = d[4] - 2.0f * d[2], odd_near = d[3] - 2.0f * d[1];
  v[0] = d[0] + d[4] - 2.5f * d[2];
  v[1] = even_far + ROOT_2 * odd_far, v[2] = even_far - ROOT_2 * odd_far;
  v[3] = even_near + ROOT_2 / 2 * odd_near, v[4] = even_near - ROOT_2 / 2 * odd_near;
  v[5] = d[1] + d[5] - 2.5f * d[3];
}

// The factors at +-point, where the other points' polynomial is x^4 + middle x^2 + low.
INLINE void input_transform_pair(vec *v, const vec *d, float point, float middle, float low) {
  vec even = low * d[2] + (middle * d[4] + d[6]), odd = low * d[1] + (middle * d[3] + d[5]);
  v[0] = even + point * odd, v[1] = even - point * odd;
}

// At 0, +-1, +-2, +-1/2 and infinity.
INLINE void input_transform_8(vec *v, const vec *d) {
  v[0] = d[6] - d[0] + 5.25f * (d[2] - d[4]);
  input_transform_pair(v + 1, d, 1, -4.25f, 1);
  input_transform_pair(v + 3, d, 2, -1.25f, 0.25f);
  input_transform_pair(v + 5, d, 0.5f, -5, 4);
  v[7] = d[7] - d[1] + 5.25f * (d[3] - d[5]);
}

// After 0, the points come in pairs of one size.
INLINE float point_of_pair(int points, int64_t pair) {
  return points == 6 ? (pair ? ROOT_2 / 2 : ROOT_2) : pair == 0 ? 1 : pair == 1 ? 2 : 0.5f;
}

INLINE float square_of_pair(int points, int64_t pair) {
  return points == 6 ? (pair ? 0.5f : 2)
                     : point_of_pair(points, pair) * point_of_pair(points, pair);
}

// Output i is the sum of each product times the i-th power of its point.
INLINE void output_transform_pairs(int points, int outputs, vec *y, const vec *m) {
  UNROLL for (int i = 0; i < outputs; i++) {
    y[i] = i == 0 ? m[0] : i == outputs - 1 ? m[points - 1] : splat(-0.0f);
  }
  UNROLL for (int pair = 0; pair < points / 2 - 1; pair++) {
    float point = point_of_pair(points, pair), square = square_of_pair(points, pair), power = 1;
    vec even = m[2 * pair + 1] + m[2 * pair + 2], odd = m[2 * pair + 1] - m[2 * pair + 2];
    UNROLL for (int i = 0; i < outputs; i += 2, power *= square) {
      y[i] += power * even;
      if (i + 1 < outputs) y[i + 1] += power * point * odd;
    }
  }
}

// Of g[first], g[first + step] and so on, as coefficients from the lowest power up.
INLINE vec polynomial(const vec *g, int first, int step, int end, float at) {
  int last = first + (end - 1 - first) / step * step;
  vec value = g[last];
  UNROLL for (int i = last - step; i >= first; i -= step) { value = value * at + g[i]; }
  return value;
}

// The taps' polynomial at each point. It is not yet divided by the `lagrange_denominator`.
INLINE void filter_transform(int points, int taps, vec *v, const vec *g) {
  v[0] = g[0], v[points - 1] = g[taps - 1];
  UNROLL for (int pair = 0; pair < points / 2 - 1; pair++) {
    float point = point_of_pair(points, pair), square = square_of_pair(points, pair);
    vec even = polynomial(g, 0, 2, taps, square), odd = polynomial(g, 1, 2, taps, square);
    v[2 * pair + 1] = even + point * odd, v[2 * pair + 2] = even - point * odd;
  }
}

INLINE float lagrange_denominator(int points, int64_t place) {
  if (place == points - 1) return 1;
  int64_t own = (place + 1) / 2 - 1;
  float square = place ? square_of_pair(points, own) : 0, product = place ? 2 * square : 1;
  UNROLL for (int pair = 0; pair < points / 2 - 1; pair++) {
    if (pair != own) product *= square - square_of_pair(points, pair);
  }
  return product;
}

// Three taps at a stride of two. The outer taps form a two-tap kernel over the even inputs, at
// 0, 1, -1, 2 and infinity. The middle tap meets the odd inputs as they are.
INLINE void input_transform_strided(vec *v, const vec *d) {
  vec odd = d[3] - d[1], upper = d[3] - d[2];
  v[0] = 2.0f * (d[0] - d[2]) + odd;
  v[1] = upper - 2.0f * d[1];
  v[2] = upper + 2.0f * (d[1] - d[2]);
  v[3] = odd;
  v[4] = d[4] - d[2] - 2.0f * odd;
}

// Inputs along an axis that are transformed together. With a stride, those are the even ones, and
// then each odd one alone. Taken apart so, a patch needs far fewer registers.
typedef struct {
  int count, first_cell, step, first_point;
} input_phase;

INLINE int phase_count(int points) { return points == 9 ? 5 : 1; }

INLINE input_phase phase_of(int points, int index) {
  if (points != 9) return (input_phase){points, 0, 1, 0};
  return index ? (input_phase){1, 2 * index - 1, 2, 4 + index} : (input_phase){5, 0, 2, 0};
}

INLINE void output_transform_strided(vec *y, const vec *m) {
  vec even = m[1] + m[2], odd = m[1] - m[2];
  y[0] = m[0] + even + (m[3] + m[5]);
  y[1] = 2.0f * m[3] + (odd + m[6]);
  y[2] = 4.0f * m[3] + (even + m[7]);
  y[3] = 8.0f * m[3] + (odd + m[4] + m[8]);
}

// The middle tap's four points have the same weights, which are stored once.
INLINE int64_t weights_of_point(int points, int64_t point) {
  return points == 9 ? min(point, 5) : point;
}

// An axis with one tap has one point, and needs no transform.
INLINE void input_transform(int points, vec *v, const vec *d) {
  if (points == 1) v[0] = d[0];
  if (points == 4) input_transform_4(v, d);
  if (points == 5) input_transform_strided(v, d);
  if (points == 6) input_transform_6(v, d);
  if (points == 8) input_transform_8(v, d);
}

INLINE void output_transform(int points, int outputs, vec *y, const vec *m) {
  return points == 9 ? output_transform_strided(y, m)
                     : output_transform_pairs(points, outputs, y, m);
}
