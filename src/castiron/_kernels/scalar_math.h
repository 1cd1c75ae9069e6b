// The Graph's pointwise functions on single numbers. `real_` ones serve every float type and
// `int_` ones every integer type and bool: the caller narrows the result, which rounds or wraps
// it as PyTorch would.
#ifndef CASTIRON_SCALAR_MATH_H
#define CASTIRON_SCALAR_MATH_H

#include "vector.h"

INLINE double real_add(double a, double b) { return a + b; }
INLINE double real_sub(double a, double b) { return a - b; }
INLINE double real_mul(double a, double b) { return a * b; }
INLINE double real_div(double a, double b) { return a / b; }
INLINE double real_mul_add(double a, double b, double c) { return a * b + c; }
INLINE double real_neg(double x) { return -x; }
INLINE double real_abs(double x) { return __builtin_fabs(x); }
INLINE double real_reciprocal(double x) { return 1 / x; }
INLINE double real_sqrt(double x) { return __builtin_sqrt(x); }
INLINE double real_rsqrt(double x) { return 1 / __builtin_sqrt(x); }
INLINE double real_clamp_min(double x, double bound) { return bound > x ? bound : x; }
INLINE double real_clamp_max(double x, double bound) { return bound < x ? bound : x; }
INLINE double real_maximum(double a, double b) { return b > a || b != b ? b : a; }
INLINE double real_minimum(double a, double b) { return b < a || b != b ? b : a; }
INLINE double real_relu(double x) { return real_clamp_min(x, 0); }

INLINE double real_floor(double x) {
  if (!(real_abs(x) < 0x1p52)) return x;
  double whole = (double)(int64_t)x;
  return __builtin_copysign(whole - (whole > x), x);
}

INLINE double real_ceil(double x) { return -real_floor(-x); }

INLINE int64_t int_add(int64_t a, int64_t b) { return (int64_t)((uint64_t)a + (uint64_t)b); }
INLINE int64_t int_sub(int64_t a, int64_t b) { return (int64_t)((uint64_t)a - (uint64_t)b); }
INLINE int64_t int_mul(int64_t a, int64_t b) { return (int64_t)((uint64_t)a * (uint64_t)b); }
INLINE int64_t int_mul_add(int64_t a, int64_t b, int64_t c) { return int_add(int_mul(a, b), c); }
INLINE int64_t int_neg(int64_t x) { return int_sub(0, x); }
INLINE int64_t int_abs(int64_t x) { return x < 0 ? int_neg(x) : x; }
INLINE int64_t int_maximum(int64_t a, int64_t b) { return max(a, b); }
INLINE int64_t int_minimum(int64_t a, int64_t b) { return min(a, b); }
INLINE int64_t int_clamp_min(int64_t x, int64_t bound) { return max(x, bound); }
INLINE int64_t int_clamp_max(int64_t x, int64_t bound) { return min(x, bound); }
INLINE int64_t int_relu(int64_t x) { return max(x, 0); }
INLINE int64_t int_floor(int64_t x) { return x; }
INLINE int64_t int_ceil(int64_t x) { return x; }
INLINE int64_t int_bitwise_and(int64_t a, int64_t b) { return a & b; }
INLINE int64_t int_bitwise_or(int64_t a, int64_t b) { return a | b; }
INLINE int64_t int_bitwise_xor(int64_t a, int64_t b) { return a ^ b; }

// The caller has ruled out a divisor of zero. The CPU would also trap on INT64_MIN / -1.
INLINE int64_t int_trunc_divide(int64_t a, int64_t b) { return b == -1 ? int_neg(a) : a / b; }
INLINE int64_t int_fmod(int64_t a, int64_t b) { return b == -1 ? 0 : a % b; }

INLINE int64_t int_remainder(int64_t a, int64_t b) {
  int64_t rest = int_fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

INLINE int64_t int_floor_divide(int64_t a, int64_t b) {
  return int_trunc_divide(a, b) - (int_remainder(a, b) != int_fmod(a, b));
}

// C leaves a float that fits no integer undefined; this is what x86 gives.
INLINE int64_t real_to_int(double x) { return real_abs(x) < 0x1p63 ? (int64_t)x : INT64_MIN; }

INLINE uint32_t bits_of(float x) {
  uint32_t word;
  __builtin_memcpy(&word, &x, 4);
  return word;
}

INLINE float float_of(uint32_t word) {
  float x;
  __builtin_memcpy(&x, &word, 4);
  return x;
}

// The half-precision types live in memory as their bits. Narrowing rounds to nearest, ties to even.
INLINE float from_bfloat16(uint16_t x) { return float_of((uint32_t)x << 16); }

INLINE uint16_t to_bfloat16(float x) {
  uint32_t word = bits_of(x);
  return x != x ? 0x7fc0 : (uint16_t)((word + 0x7fff + (word >> 16 & 1)) >> 16);
}

INLINE float from_float16(uint16_t x) {
  uint32_t size = x & 0x7fffu, rebias = size >= 0x7c00 ? 224u : 112u;
  float value = size < 0x400 ? (float)size * 0x1p-24f : float_of((size << 13) + (rebias << 23));
  return x >> 15 ? -value : value;
}

INLINE uint16_t to_float16(float x) {
  uint32_t sign = bits_of(x) >> 16 & 0x8000, size = bits_of(x) & 0x7fffffff;
  if (size >= 0x47800000) return (uint16_t)(sign | (x != x ? 0x7e00 : 0x7c00));
  // Beside one half, a float's last bit is worth 2^-24, as is that of a denormal float16.
  if (size < 0x38800000) return (uint16_t)(sign | (bits_of(float_of(size) + 0.5f) & 0x7ff));
  return (uint16_t)(sign | (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13);
}

#endif
