// The Graph's pointwise functions and reductions on vectors. NaN and infinity come out as they
// do in PyTorch. The coefficients are minimax fits; each comment gives the error in float32.
#ifndef CASTIRON_VECTOR_MATH_H
#define CASTIRON_VECTOR_MATH_H

#include "vector.h"

#define SIGN_BIT 0x80000000u

INLINE vec vec_add(vec a, vec b) { return a + b; }
INLINE vec vec_sub(vec a, vec b) { return a - b; }
INLINE vec vec_mul(vec a, vec b) { return a * b; }
INLINE vec vec_div(vec a, vec b) { return a / b; }
INLINE vec vec_mul_add(vec a, vec b, vec c) { return a * b + c; }
INLINE vec vec_neg(vec x) { return -x; }
INLINE vec vec_abs(vec x) { return (vec)((bits)x & ~SIGN_BIT); }
INLINE vec vec_reciprocal(vec x) { return 1.0f / x; }
INLINE vec vec_copysign(vec x, vec sign) {
  return (vec)((bits)vec_abs(x) | ((bits)sign & SIGN_BIT));
}

INLINE mask vec_eq(vec a, vec b) { return a == b; }
INLINE mask vec_ne(vec a, vec b) { return a != b; }
INLINE mask vec_lt(vec a, vec b) { return a < b; }
INLINE mask vec_le(vec a, vec b) { return a <= b; }
INLINE mask vec_gt(vec a, vec b) { return a > b; }
INLINE mask vec_ge(vec a, vec b) { return a >= b; }
INLINE mask vec_bitwise_and(mask a, mask b) { return a & b; }
INLINE mask vec_bitwise_or(mask a, mask b) { return a | b; }
INLINE mask vec_bitwise_xor(mask a, mask b) { return a ^ b; }

// A NaN in x survives these. The bound must not be one.
INLINE vec vec_clamp_min(vec x, vec bound) {
#if LANES == 8 && defined(__AVX2__)
  return __builtin_ia32_maxps256(bound, x);
#else
  return vec_where(bound > x, bound, x);
#endif
}

INLINE vec vec_clamp_max(vec x, vec bound) {
#if LANES == 8 && defined(__AVX2__)
  return __builtin_ia32_minps256(bound, x);
#else
  return vec_where(bound < x, bound, x);
#endif
}

INLINE vec clamp(vec x, float low, float high) {
  return vec_clamp_max(vec_clamp_min(x, splat(low)), splat(high));
}

// A lane of all ones is a NaN.
INLINE vec vec_maximum(vec a, vec b) { return (vec)((mask)vec_clamp_min(a, b) | (b != b)); }
INLINE vec vec_minimum(vec a, vec b) { return (vec)((mask)vec_clamp_max(a, b) | (b != b)); }

INLINE vec vec_relu(vec x) { return vec_clamp_min(x, splat(0)); }
INLINE vec vec_hardsigmoid(vec x) { return clamp(x + 3.0f, 0, 6) * (1.0f / 6); }
INLINE vec vec_hardswish(vec x) { return x * vec_hardsigmoid(x); }

INLINE vec vec_sqrt(vec x) {
#ifdef __clang__
  return __builtin_elementwise_sqrt(x);
#else
  for (int lane = 0; lane < LANES; lane++) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
#endif
}

INLINE vec vec_rsqrt(vec x) { return 1.0f / vec_sqrt(x); }

// Adding this rounds a small float to an integer n, and leaves n + 127 in the lowest bits.
#define ROUNDER (0x1.8p23f + 127)
#define LOG2_E 1.44269504f

INLINE vec power_of_two(vec rounded) { return (vec)((bits)rounded << 23); }

// e^r for |r| <= ln(2) / 2, to 1.5e-7.
INLINE vec exp_near_zero(vec r) {
  vec p = 0.00829032622f * r + 0.0418979637f;
  p = p * r + 0.166676357f;
  p = p * r + 0.499991506f;
  p = p * r + 0.999999702f;
  return p * r + 1.0f;
}

INLINE vec vec_exp(vec x) {
  x = clamp(x, -105, 89);
  vec n = (x * LOG2_E + ROUNDER) - ROUNDER;
  vec r = x - n * 0.693359375f;  // ln 2 in two parts; the first product is exact
  r = r + n * 2.12194440e-4f;
  // Scaling in two halves reaches both infinity and the denormals.
  vec half = n * 0.5f + ROUNDER;
  vec rest = n - (half - ROUNDER) + ROUNDER;
  return exp_near_zero(r) * power_of_two(half) * power_of_two(rest);
}

// With e^-x = 2^n e^r, and e^r = (even + r) / (even - r) to 5e-7, the sigmoid's division serves
// the exponential too. Below -88.4, 2^n is infinite and the result is zero.
INLINE vec vec_sigmoid(vec x) {
  x = clamp(x, -89, 87);
  vec rounded = ROUNDER - x * LOG2_E;
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
  vec r = (ROUNDER - rounded) * 0.693147181f - x;
#else  // the product would be rounded, so ln 2 comes in two parts
  vec r = ((ROUNDER - rounded) * 0.693359375f - x) - (ROUNDER - rounded) * 2.12194440e-4f;
#endif
  vec even = 0.166250452f * (r * r) + 2.0000124f, below = even - r;
  return below / ((even + r) * power_of_two(rounded) + below);
}

INLINE vec vec_silu(vec x) { return x * vec_sigmoid(x); }

// Relative error 4e-7.
INLINE vec vec_tanh(vec x) {
  vec s = x * x;
  vec p = (((1.33546507e-8f * s + 2.06090735e-5f) * s + 0.0034955875f) * s + 0.133810252f) * s + 1;
  vec q = (((7.77655373e-7f * s + 3.28563387e-4f) * s + 0.0258769803f) * s + 0.467143416f) * s + 1;
  return vec_where(s > 7.8f * 7.8f, vec_copysign(splat(1), x), x * p / q);
}

// Relative error 4e-7.
INLINE vec vec_erf(vec x) {
  vec s = x * x;
  vec p = ((2.066467e-6f * s + 2.85063317e-4f) * s + 0.00373839028f) * s + 0.0526682176f;
  p = (p * s + 0.189667836f) * s + 1.12837911f;
  vec q = ((3.82700164e-5f * s + 0.00115738716f) * s + 0.0149143655f) * s + 0.113819376f;
  q = (q * s + 0.501421511f) * s + 1;
  return vec_where(s > 3.7f * 3.7f, vec_copysign(splat(1), x), x * p / q);
}

INLINE vec vec_gelu(vec x) { return 0.5f * x * (1.0f + vec_erf(x * 0.707106781f)); }

// 1 + tanh(u) is 2 sigmoid(2u).
INLINE vec vec_gelu_tanh(vec x) {
  return x * vec_sigmoid(x * (0.0713548163f * (x * x) + 1.59576912f));
}

// Combines all lanes, always in the same order.
INLINE float across_lanes(vec x, vec combine(vec, vec)) {
#define OTHER(lane, by) (lane) ^ (by), (lane + 1) ^ (by), (lane + 2) ^ (by), (lane + 3) ^ (by)
#define BY_8(lane) OTHER(lane, 8 % LANES)
#define BY_4(lane) OTHER(lane, 4 % LANES)
#define BY_2(lane) OTHER(lane, 2)
#define BY_1(lane) OTHER(lane, 1)
  if (LANES > 8) x = combine(x, __builtin_shufflevector(x, x, EACH_QUAD(BY_8)));
  if (LANES > 4) x = combine(x, __builtin_shufflevector(x, x, EACH_QUAD(BY_4)));
  x = combine(x, __builtin_shufflevector(x, x, EACH_QUAD(BY_2)));
  return combine(x, __builtin_shufflevector(x, x, EACH_QUAD(BY_1)))[0];
#undef OTHER
#undef BY_8
#undef BY_4
#undef BY_2
#undef BY_1
}

#endif
