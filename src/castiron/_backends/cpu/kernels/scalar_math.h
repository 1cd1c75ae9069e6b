// The Graph's pointwise functions on single numbers. `real_` ones serve every float type and
// `int_` ones every integer type and bool: the caller converts the result, which rounds or wraps
// it as PyTorch would.
#pragma once

#include "vector.h"

// Adding this rounds a small float to an integer, and leaves that in the lowest bits.
#define INTEGER_ROUNDER 0x1.8p23f

// These are linked in from the toolchain, if a model calls any. Some systems prefix their symbols.
#define QUOTED(text) #text
#define PREFIXED(prefix, name) QUOTED(prefix) #name
#define FROM_LIBM(name) __asm__(PREFIXED(__USER_LABEL_PREFIX__, name))
double real_exp(double x) FROM_LIBM(exp);
double real_exp2(double x) FROM_LIBM(exp2);
double real_expm1(double x) FROM_LIBM(expm1);
double real_log(double x) FROM_LIBM(log);
double real_log2(double x) FROM_LIBM(log2);
double real_log10(double x) FROM_LIBM(log10);
double real_log1p(double x) FROM_LIBM(log1p);
double real_sin(double x) FROM_LIBM(sin);
double real_cos(double x) FROM_LIBM(cos);
double real_tan(double x) FROM_LIBM(tan);
double real_asin(double x) FROM_LIBM(asin);
double real_acos(double x) FROM_LIBM(acos);
double real_atan(double x) FROM_LIBM(atan);
double real_sinh(double x) FROM_LIBM(sinh);
double real_cosh(double x) FROM_LIBM(cosh);
double real_tanh(double x) FROM_LIBM(tanh);
double real_asinh(double x) FROM_LIBM(asinh);
double real_acosh(double x) FROM_LIBM(acosh);
double real_atanh(double x) FROM_LIBM(atanh);
double real_erf(double x) FROM_LIBM(erf);
double real_erfc(double x) FROM_LIBM(erfc);
double real_bessel_j0(double x) FROM_LIBM(j0);
double real_bessel_j1(double x) FROM_LIBM(j1);
double real_bessel_y0(double x) FROM_LIBM(y0);
double real_bessel_y1(double x) FROM_LIBM(y1);
double real_pow(double a, double b) FROM_LIBM(pow);
double real_atan2(double a, double b) FROM_LIBM(atan2);
double real_hypot(double a, double b) FROM_LIBM(hypot);
double real_fmod(double a, double b) FROM_LIBM(fmod);
double log_gamma_and_sign(double x, int *sign) FROM_LIBM(lgamma_r);

INLINE bool real_eq(double a, double b) { return a == b; }
INLINE bool real_ne(double a, double b) { return a != b; }
INLINE bool real_lt(double a, double b) { return a < b; }
INLINE bool real_le(double a, double b) { return a <= b; }
INLINE bool real_gt(double a, double b) { return a > b; }
INLINE bool real_ge(double a, double b) { return a >= b; }
INLINE double real_add(double a, double b) { return a + b; }
INLINE double real_sub(double a, double b) { return a - b; }
INLINE double real_mul(double a, double b) { return a * b; }
INLINE double real_div(double a, double b) { return a / b; }
INLINE double real_mul_add(double a, double b, double c) { return a * b + c; }
INLINE double real_neg(double x) { return -x; }
INLINE double real_abs(double x) { return __builtin_fabs(x); }
INLINE double real_copysign(double x, double sign) { return __builtin_copysign(x, sign); }
INLINE double real_reciprocal(double x) { return 1 / x; }
INLINE double real_sqrt(double x) { return __builtin_sqrt(x); }
INLINE double real_rsqrt(double x) { return 1 / __builtin_sqrt(x); }
INLINE double real_clamp_min(double x, double bound) { return bound > x ? bound : x; }
INLINE double real_clamp_max(double x, double bound) { return bound < x ? bound : x; }
INLINE double real_maximum(double a, double b) { return b > a || b != b ? b : a; }
INLINE double real_minimum(double a, double b) { return b < a || b != b ? b : a; }
INLINE double real_quantize(double x, double zero, double low, double high) {
  float bounded = (float)real_clamp_max(real_clamp_min(low - zero, x), high - zero);
  return (float)(bounded + INTEGER_ROUNDER) - (INTEGER_ROUNDER - (float)zero);
}
INLINE double real_relu(double x) { return real_clamp_min(x, 0); }
INLINE double real_hardsigmoid(double x) { return real_clamp_max(real_relu(x + 3), 6) / 6; }
INLINE double real_hardswish(double x) { return x * real_hardsigmoid(x); }
INLINE double real_sigmoid(double x) { return 1 / (1 + real_exp(-x)); }
INLINE double real_silu(double x) { return x / (1 + real_exp(-x)); }
INLINE double real_gelu(double x) { return 0.5 * x * (1 + real_erf(x * 0.7071067811865476)); }
INLINE double real_lgamma(double x) { return log_gamma_and_sign(x, &(int){0}); }

INLINE double real_gelu_tanh(double x) {
  return 0.5 * x * (1 + real_tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)));
}

INLINE double real_logaddexp(double a, double b) {
  return real_maximum(a, b) + real_log1p(real_exp(a == b ? 0 : -real_abs(a - b)));
}

INLINE double real_floor(double x) {
  if (!(real_abs(x) < 0x1p52)) return x;
  double whole = (double)(int64_t)x;
  return real_copysign(whole - (whole > x), x);
}

INLINE double real_ceil(double x) { return -real_floor(-x); }
INLINE double real_trunc(double x) { return x < 0 ? real_ceil(x) : real_floor(x); }

INLINE double real_round(double x) {
  return real_abs(x) < 0x1p52 ? real_copysign(real_abs(x) + 0x1p52 - 0x1p52, x) : x;
}

INLINE double real_remainder(double a, double b) {
  double rest = real_fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

// floor(a / b) would be one too large where the quotient rounds up to an integer.
INLINE double real_floor_divide(double a, double b) {
  if (b == 0) return a / b;
  double rest = real_fmod(a, b);
  double whole = real_round((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0));
  return whole == 0 ? real_copysign(0, a / b) : whole;
}

INLINE bool int_eq(int64_t a, int64_t b) { return a == b; }
INLINE bool int_ne(int64_t a, int64_t b) { return a != b; }
INLINE bool int_lt(int64_t a, int64_t b) { return a < b; }
INLINE bool int_le(int64_t a, int64_t b) { return a <= b; }
INLINE bool int_gt(int64_t a, int64_t b) { return a > b; }
INLINE bool int_ge(int64_t a, int64_t b) { return a >= b; }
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
INLINE int64_t int_bitwise_and(int64_t a, int64_t b) { return a & b; }
INLINE int64_t int_bitwise_or(int64_t a, int64_t b) { return a | b; }
INLINE int64_t int_bitwise_xor(int64_t a, int64_t b) { return a ^ b; }

INLINE int64_t int_bitwise_left_shift(int64_t x, int64_t by) {
  return within(by, 64) ? (int64_t)((uint64_t)x << by) : 0;
}

INLINE int64_t int_bitwise_right_shift(int64_t x, int64_t by) {
  return x >> (within(by, 64) ? by : 63);
}

INLINE int64_t int_pow(int64_t base, int64_t exponent) {
  if (exponent < 0 && int_abs(base) != 1) return 0;
  int64_t result = 1;
  for (uint64_t left = (uint64_t)exponent; left; left /= 2, base = int_mul(base, base)) {
    if (left % 2) result = int_mul(result, base);
  }
  return result;
}

INLINE int64_t int_gcd(int64_t a, int64_t b) {
  uint64_t larger = (uint64_t)int_abs(a), smaller = (uint64_t)int_abs(b);
  while (smaller) {
    uint64_t rest = larger % smaller;
    larger = smaller;
    smaller = rest;
  }
  return (int64_t)larger;
}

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

// clang-format off
#define BITCAST(to, from, x) ((union { from given; to seen; }){x}.seen)
// clang-format on

INLINE uint32_t bits_of(float x) { return BITCAST(uint32_t, float, x); }
INLINE float float_of(uint32_t word) { return BITCAST(float, uint32_t, word); }

// The half-precision types live in memory as their bits. Converting rounds to nearest, ties to
// even.
INLINE float from_bfloat16(uint16_t x) { return float_of((uint32_t)x << 16); }

INLINE uint16_t to_bfloat16(float x) {
  uint32_t word = bits_of(x);
  return x != x ? 0x7fc0 : (uint16_t)((word + 0x7fff + (word >> 16 & 1)) >> 16);
}

// A GPU has an instruction for each, and so have most CPUs that emulate one.
#if defined(__NVPTX__) || (defined(EMULATED) && (defined(__F16C__) || defined(__aarch64__)))
INLINE float from_float16(uint16_t x) { return BITCAST(_Float16, uint16_t, x); }
INLINE uint16_t to_float16(float x) { return BITCAST(uint16_t, _Float16, (_Float16)x); }
#else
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
