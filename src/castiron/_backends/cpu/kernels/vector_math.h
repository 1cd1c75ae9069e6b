// The Graph's pointwise functions and reductions on vectors. NaN and infinity come out as they
// do in PyTorch. The coefficients are minimax fits; each comment gives the error in float32.
#pragma once

#include "scalar_math.h"
#include "small_types.h"
#include "vector.h"
#include "wide.h"

#define SIGN_BIT 0x80000000u
// Marks a loop over lanes. Left rolled, it may still become vector code; unrolled, it never does.
#define LANEWISE _Pragma("GCC unroll 1")

INLINE vec vec_add(vec a, vec b) { return a + b; }
INLINE vec vec_sub(vec a, vec b) { return a - b; }
INLINE vec vec_mul(vec a, vec b) { return a * b; }
INLINE vec vec_div(vec a, vec b) { return a / b; }
INLINE vec vec_mul_add(vec a, vec b, vec c) { return a * b + c; }
INLINE vec vec_neg(vec x) { return -x; }
INLINE vec vec_abs(vec x) { return (vec)((bits)x & ~SIGN_BIT); }
INLINE vec vec_reciprocal(vec x) { return 1.0f / x; }
INLINE vec vec_copysign(vec x, vec sign) {
  vec result = (vec)((bits)vec_abs(x) | ((bits)sign & SIGN_BIT));
#if LANES == 16 && defined(__AVX512F__)
  __asm__("" : "+v"(result));  // LLVM 22 would merge it with a vec_where, and wrongly
#endif
  return result;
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

INLINE mask vec_to_bool(vec x) { return x != 0; }
INLINE vec vec_from_bool(mask x) { return (vec)(x & (mask)splat(1)); }

// On Arm these builtins are one instruction each.
#if defined(__aarch64__) && __has_builtin(__builtin_elementwise_maximum)
#define HAS_ARM_MAXIMUM
#endif

// A NaN in x survives these. The bound must not be one.
INLINE vec vec_clamp_min(vec x, vec bound) {
#if LANES == 16 && defined(__AVX512F__)
  __asm__("vmaxps %2, %1, %0" : "=v"(x) : "v"(bound), "v"(x));
  return x;
#elif LANES == 8 && defined(__AVX2__)
  return __builtin_ia32_maxps256(bound, x);
#elif defined(HAS_ARM_MAXIMUM)
  return __builtin_elementwise_maximum(x, bound);
#elif defined(ARMV7_NEON)
  __asm__("vmax.f32 %q0, %q1, %q2" : "=w"(x) : "w"(x), "w"(bound));
  return x;
#elif LANES == 4 && defined(__wasm_simd128__)
  return __builtin_wasm_pmax_f32x4(x, bound);
#else
  return vec_where(bound > x, bound, x);
#endif
}

INLINE vec vec_clamp_max(vec x, vec bound) {
#if LANES == 16 && defined(__AVX512F__)
  __asm__("vminps %2, %1, %0" : "=v"(x) : "v"(bound), "v"(x));
  return x;
#elif LANES == 8 && defined(__AVX2__)
  return __builtin_ia32_minps256(bound, x);
#elif defined(HAS_ARM_MAXIMUM)
  return __builtin_elementwise_minimum(x, bound);
#elif defined(ARMV7_NEON)
  __asm__("vmin.f32 %q0, %q1, %q2" : "=w"(x) : "w"(x), "w"(bound));
  return x;
#elif LANES == 4 && defined(__wasm_simd128__)
  return __builtin_wasm_pmin_f32x4(x, bound);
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

// With the bound first, a NaN becomes the bound.
INLINE vec vec_quantize(vec x, vec zero, vec low, vec high) {
  x = vec_clamp_max(vec_clamp_min(low - zero, x), high - zero);
  return (x + INTEGER_ROUNDER) - (INTEGER_ROUNDER - zero);
}

INLINE vec vec_relu(vec x) { return vec_clamp_min(x, splat(0)); }
INLINE vec vec_hardsigmoid(vec x) { return clamp(x + 3.0f, 0, 6) * (1.0f / 6); }
INLINE vec vec_hardswish(vec x) { return x * vec_hardsigmoid(x); }

INLINE vec vec_sqrt(vec x) {
#if __has_builtin(__builtin_elementwise_sqrt)
  return __builtin_elementwise_sqrt(x);
#else
  for (int lane = 0; lane < LANES; lane++) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
#endif
}

INLINE vec vec_rsqrt(vec x) { return 1.0f / vec_sqrt(x); }

// From 2^23 up a float has no fraction, so adding that rounds to nearest, ties to even.
INLINE vec vec_round(vec x) {
  vec size = vec_abs(x);
  return vec_where(size < 0x1p23f, vec_copysign(size + 0x1p23f - 0x1p23f, x), x);
}

INLINE vec vec_floor(vec x) { return vec_round(x) - vec_from_bool(vec_round(x) > x); }
INLINE vec vec_ceil(vec x) { return -vec_floor(-x); }
INLINE vec vec_trunc(vec x) { return vec_copysign(vec_floor(vec_abs(x)), x); }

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

// a / b to a few ulps, for a b of 1 or more.
INLINE vec near_quotient(vec a, vec b) {
#ifdef ARMV7_NEON
  vec inverse, correction;
  b *= 0.25f;  // past 2^126, its inverse would flush to zero
  __asm__("vrecpe.f32 %q0, %q1" : "=w"(inverse) : "w"(b));
  UNROLL for (int newton_step = 0; newton_step < 2; newton_step++) {
    __asm__("vrecps.f32 %q0, %q1, %q2" : "=w"(correction) : "w"(b), "w"(inverse));
    inverse *= correction;
  }
  return a * inverse * 0.25f;
#else
  return a / b;
#endif
}

// An activation is one long chain of operations, and a core looks ahead over only two or three
// such chains. So these take several vectors through each operation together, in place.
enum { TOGETHER = 4 };
#define EACH UNROLL for (int i = 0; i < count; i++)

#if LANES == 16 && defined(__AVX512F__)
// 1 + e^-x, to 6e-7. With e^-x = 2^n e^-r and n in sixteenths, one register holds the powers of
// n's fraction, and the lowest bits of the rounded sum pick one. Below -88.7, it is infinite.
INLINE void sigmoid_denominators(vec d[], const vec x[], int count) {
  const vec powers = {1,           1.04427378f, 1.09050773f, 1.13878863f, 1.18920712f, 1.24185781f,
                      1.29683955f, 1.35425555f, 1.41421356f, 1.47682615f, 1.54221083f, 1.61049033f,
                      1.68179283f, 1.75625216f, 1.83400809f, 1.91520656f};
  vec r[TOGETHER], n[TOGETHER], power[TOGETHER];
  EACH r[i] = clamp(x[i], -89, 87);
  EACH power[i] = 0x1.8p19f - r[i] * LOG2_E;
  EACH n[i] = power[i] - 0x1.8p19f;
  EACH __asm__("vpermps %1, %0, %0" : "+v"(power[i]) : "v"(powers));
  EACH r[i] += n[i] * 0.693147181f;
  EACH __asm__("vscalefps %1, %0, %0" : "+v"(power[i]) : "v"(n[i]));
  EACH d[i] = 0.5f * r[i] - 1.0000587f;
  EACH d[i] = d[i] * r[i] + 1;
  EACH d[i] = d[i] * power[i] + 1;
}

INLINE void each_sigmoid(vec x[], int count) {
  vec d[TOGETHER];
  sigmoid_denominators(d, x, count);
  EACH x[i] = 1 / d[i];
}

INLINE void each_silu(vec x[], int count) {
  vec d[TOGETHER];
  sigmoid_denominators(d, x, count);
  EACH x[i] /= d[i];
}
#else
// With e^-x = 2^n e^r, and e^r = (even + r) / (even - r) to 5e-7, the sigmoid's division serves
// the exponential too. Below -88.4, 2^n is infinite and the result is zero.
INLINE void each_sigmoid(vec x[], int count) {
  vec rounded[TOGETHER], even[TOGETHER];
  EACH x[i] = clamp(x[i], -89, 87);
  EACH rounded[i] = ROUNDER - x[i] * LOG2_E;
#if defined(__FMA__) || defined(__aarch64__)
  EACH x[i] = (ROUNDER - rounded[i]) * 0.693147181f - x[i];
#else  // the product would be rounded, so ln 2 comes in two parts
  EACH x[i] = (ROUNDER - rounded[i]) * 0.693359375f - x[i];
  EACH x[i] -= (ROUNDER - rounded[i]) * 2.12194440e-4f;
#endif
  EACH even[i] = x[i] * x[i];
  EACH even[i] = 0.166250452f * even[i] + 2.0000124f;
  EACH rounded[i] = (even[i] + x[i]) * power_of_two(rounded[i]) + (even[i] - x[i]);
  EACH x[i] = near_quotient(even[i] - x[i], rounded[i]);
}

INLINE void each_silu(vec x[], int count) {
  vec gate[TOGETHER];
  EACH gate[i] = x[i];
  each_sigmoid(gate, count);
  EACH x[i] *= gate[i];
}
#endif

// For coarse sums. On x86 it has a relative error of 1.4e-4, and with AVX-512 needs no division.
INLINE void each_rough_silu(vec x[], int count) {
#if LANES == 16 && defined(__AVX512F__) && defined(__AVX512DQ__)
  vec t[TOGETHER], f[TOGETHER], p[TOGETHER];
  EACH t[i] = x[i] * -LOG2_E;
  EACH __asm__("vreduceps $9, %1, %0" : "=v"(f[i]) : "v"(t[i]));  // t - floor(t)
  EACH p[i] = 0.07802457f * f[i] + 0.2260672f;
  EACH p[i] = p[i] * f[i] + 0.6958335f;
  EACH p[i] = p[i] * f[i] + 0.9999252f;
  EACH __asm__("vscalefps %1, %0, %0" : "+v"(p[i]) : "v"(t[i]));
  EACH p[i] += 1;
  EACH __asm__("vrcp14ps %0, %0" : "+v"(p[i]));
  EACH x[i] *= p[i];
#elif LANES == 8 && defined(__AVX2__) && defined(__FMA__)
  vec rounded[TOGETHER], r[TOGETHER], p[TOGETHER];
  EACH r[i] = clamp(x[i], -89, 87);
  EACH rounded[i] = ROUNDER - r[i] * LOG2_E;
  EACH r[i] = (ROUNDER - rounded[i]) * 0.693147181f - r[i];
  EACH p[i] = 0.16566868f * r[i] + 0.5049644f;
  EACH p[i] = p[i] * r[i] + 1.0001643f;
  EACH p[i] = p[i] * r[i] + 0.99992806f;
  EACH x[i] /= p[i] * power_of_two(rounded[i]) + 1;
#else
  each_silu(x, count);
#endif
}

// 1 + tanh(u) is 2 sigmoid(2u).
INLINE void each_gelu_tanh(vec x[], int count) {
  vec gate[TOGETHER];
  EACH gate[i] = x[i] * (0.0713548163f * (x[i] * x[i]) + 1.59576912f);
  each_sigmoid(gate, count);
  EACH x[i] *= gate[i];
}

// Relative error 4e-7.
INLINE void each_erf(vec x[], int count) {
  vec s[TOGETHER], p[TOGETHER], q[TOGETHER];
  EACH s[i] = x[i] * x[i];
  EACH p[i] = 2.066467e-6f * s[i] + 2.85063317e-4f, q[i] = 3.82700164e-5f * s[i] + 0.00115738716f;
  EACH p[i] = p[i] * s[i] + 0.00373839028f, q[i] = q[i] * s[i] + 0.0149143655f;
  EACH p[i] = p[i] * s[i] + 0.0526682176f, q[i] = q[i] * s[i] + 0.113819376f;
  EACH p[i] = p[i] * s[i] + 0.189667836f, q[i] = q[i] * s[i] + 0.501421511f;
  EACH p[i] = p[i] * s[i] + 1.12837911f, q[i] = q[i] * s[i] + 1;
  EACH p[i] = near_quotient(x[i] * p[i], q[i]);
  EACH x[i] = vec_where(s[i] > 3.7f * 3.7f, vec_copysign(splat(1), x[i]), p[i]);
}

// The same fit, for (1 + erf(x / sqrt(2))) / 2. Past its range it runs on into the clamp.
// Absolute error 1.1e-6 from -8 to 8.
INLINE void each_gelu(vec x[], int count) {
  vec s[TOGETHER], p[TOGETHER], q[TOGETHER];
  EACH s[i] = vec_clamp_max(x[i] * x[i], splat(5.3f * 5.3f));
  EACH p[i] = 0.019090831f * s[i] + 5.267053f, q[i] = s[i] + 60.4853234f;
  EACH p[i] = p[i] * s[i] + 138.146851f, q[i] = q[i] * s[i] + 1558.85645f;
  EACH p[i] = p[i] * s[i] + 3892.55687f, q[i] = q[i] * s[i] + 23792.9087f;
  EACH p[i] = p[i] * s[i] + 28035.6113f, q[i] = q[i] * s[i] + 209635.243f;
  EACH p[i] = p[i] * s[i] + 333581.052f, q[i] = q[i] * s[i] + 836163.739f;
  EACH x[i] *= clamp(x[i] * (p[i] / q[i]) + 0.5f, 0, 1);  // the sum cancels, so divide exactly
}

// Relative error 4e-7.
INLINE void each_tanh(vec x[], int count) {
  vec s[TOGETHER], p[TOGETHER], q[TOGETHER];
  EACH s[i] = x[i] * x[i];
  EACH p[i] = 1.33546507e-8f * s[i] + 2.06090735e-5f, q[i] = 7.77655373e-7f * s[i] + 3.28563387e-4f;
  EACH p[i] = p[i] * s[i] + 0.0034955875f, q[i] = q[i] * s[i] + 0.0258769803f;
  EACH p[i] = p[i] * s[i] + 0.133810252f, q[i] = q[i] * s[i] + 0.467143416f;
  EACH p[i] = p[i] * s[i] + 1, q[i] = q[i] * s[i] + 1;
  EACH p[i] = near_quotient(x[i] * p[i], q[i]);
  EACH x[i] = vec_where(s[i] > 7.8f * 7.8f, vec_copysign(splat(1), x[i]), p[i]);
}

#undef EACH

// For any constant count.
INLINE void in_turns(void each(vec[], int), vec x[], int count) {
  int turns = (count + TOGETHER - 1) / TOGETHER;
  UNROLL for (int turn = 0; turn < turns; turn++) {
    int first = count * turn / turns;
    each(x + first, count * (turn + 1) / turns - first);
  }
}

INLINE vec vec_sigmoid(vec x) { return each_sigmoid(&x, 1), x; }
INLINE vec vec_silu(vec x) { return each_silu(&x, 1), x; }
INLINE vec vec_gelu_tanh(vec x) { return each_gelu_tanh(&x, 1), x; }
INLINE vec vec_tanh(vec x) { return each_tanh(&x, 1), x; }
INLINE vec vec_erf(vec x) { return each_erf(&x, 1), x; }
INLINE vec vec_gelu(vec x) { return each_gelu(&x, 1), x; }

// vec_quantize to 0..255, for any constant count. x86 saturates as it packs four vectors into one.
INLINE void quantize_to_bytes(uint8_lanes bytes[], const vec x[], int count, int zero) {
#if (LANES == 8 && defined(__AVX2__)) || (LANES == 16 && defined(__AVX512BW__))
#if LANES == 8
  const mask order = {0, 4, 1, 5, 2, 6, 3, 7};
#else
  const mask order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
#endif
  UNROLL for (int first = 0; first < count; first += 4) {
    mask whole[4];
    UNROLL for (int i = 0; i < 4; i++) {
      // Too large a number would convert to the lowest integer, as a NaN does and should.
      vec bounded = vec_clamp_max(x[min(first + i, count - 1)], splat(255));
      __asm__("vcvtps2dq %1, %0" : "=v"(whole[i]) : "v"(bounded));
    }
    UNROLL for (int i = 0; i < 4; i += 2) {
      __asm__("vpackssdw %2, %1, %0" : "=v"(whole[i]) : "v"(whole[i]), "v"(whole[i + 1]));
      mask zeros = (mask){0} + zero * 0x10001;
      if (zero) __asm__("vpaddsw %1, %0, %0" : "+v"(whole[i]) : "v"(zeros));
    }
    __asm__("vpackuswb %1, %0, %0" : "+v"(whole[0]) : "v"(whole[2]));
    __asm__("vpermd %0, %1, %0" : "+v"(whole[0]) : "v"(order));
    UNROLL for (int i = 0; i < 4; i++) {
      if (first + i < count) __builtin_memcpy(&bytes[first + i], (char *)whole + i * LANES, LANES);
    }
  }
#else
  UNROLL for (int i = 0; i < count; i++) {
    vec whole = vec_quantize(x[i], splat((float)zero), splat(0), splat(255));
    bytes[i] = __builtin_convertvector((mask)(whole + INTEGER_ROUNDER), uint8_lanes);
  }
#endif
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

// Relative error 4e-7.
INLINE vec vec_expm1(vec x) {
  vec p = ((0.000199931841f * x + 0.00139974468f) * x + 0.00833307192f) * x + 0.0416653158f;
  p = (p * x + 0.16666668f) * x + 0.500000042f;
  return vec_where(vec_abs(x) < 0.5f, x * (p * x + 1), vec_exp(x) - 1);
}

// A positive x as m 2^exponent, with m between the square roots of 1/2 and 2.
INLINE vec mantissa(vec x, vec *exponent) {
  mask tiny = x < 0x1p-126f;
  bits word = (bits)vec_where(tiny, x * 0x1p23f, x);
  mask power = (mask)(word - 0x3f3504f3u) >> 23;
  *exponent = __builtin_convertvector(power - (tiny & 23), vec);
  return (vec)(word - ((bits)power << 23));
}

// Mends a logarithm where x is zero, negative, infinite or NaN.
INLINE vec with_log_edges(vec x, vec logarithm) {
  vec edge = vec_where(x == 0, splat(-__builtin_inff()), (vec)((mask)x | (x < 0)));
  return vec_where((x > 0) & (x < __builtin_inff()), logarithm, edge);
}

// Relative error 2e-7. With s = f / (2 + f), log(1 + f) = 2 atanh(s), and 2s = f - sf.
INLINE vec vec_log(vec x) {
  vec exponent, f = mantissa(x, &exponent) - 1, s = f / (2 + f), z = s * s;
  vec odd = ((0.298721534f * z + 0.39977527f) * z + 0.666667765f) * z;
  vec small = s * (odd - f) - exponent * 2.12194440e-4f;
  return with_log_edges(x, (small + f) + exponent * 0.693359375f);
}

// The quotient makes up for the rounding of 1 + x.
INLINE vec vec_log1p(vec x) {
  vec kept = (1 + x) - 1;
  return vec_where((kept == 0) | (x == __builtin_inff()), x, vec_log(1 + x) * (x / kept));
}

// Powers and angles go through float64, so that 10^3 is 1000 and sin(1e6) has all of its digits.
#define WIDE_ROUNDER (0x1.8p52 + 1023)

// For a positive, finite x, to 1e-13.
INLINE wide wide_log2(vec x) {
  vec exponent;
  wide m = WIDE(mantissa(x, &exponent)), s = (m - 1) / (m + 1), z = s * s;
  wide p = (0.28291980004453154 * z + 0.31990428544793476) * z + 0.41220928801023987;
  p = ((p * z + 0.5770779419955091) * z + 0.96179669411469759) * z + 2.8853900817778513;
  return p * s + WIDE(exponent);
}

// To 5e-11 before it is rounded.
INLINE vec exp2_of_wide(wide x) {
  wide rounded = x + WIDE_ROUNDER, r = x - (rounded - WIDE_ROUNDER);
  wide p = (1.5314949307742603e-5 * r + 1.5467110148853193e-4) * r + 0.0013333430776898652;
  p = (p * r + 0.0096180369115775703) * r + 0.055504109625828406;
  p = (p * r + 0.24022651075846946) * r + 0.69314718054165203;
  vec power = TO_FLOATS((p * r + 1) * (wide)((wide_bits)rounded << 52)), rough = TO_FLOATS(x);
  return vec_where(vec_abs(rough) > 200, vec_from_bool(rough > 0) / vec_from_bool(rough < 0),
                   power);
}

INLINE vec vec_exp2(vec x) { return exp2_of_wide(WIDE(x)); }
INLINE vec vec_log2(vec x) { return with_log_edges(x, TO_FLOATS(wide_log2(x))); }
INLINE vec vec_log10(vec x) {
  return with_log_edges(x, TO_FLOATS(wide_log2(x) * 0.3010299956639812));
}

INLINE vec vec_pow(vec x, vec y) {
  vec size = vec_abs(x);
  vec power = exp2_of_wide((wide_log2(size) + WIDE(with_log_edges(size, splat(0)))) * WIDE(y));
  power = vec_where((size == 1) & ((x > 0) | (y == y)), splat(1), power);
  mask whole = vec_round(y) == y, odd = whole & (vec_round(0.5f * y) != 0.5f * y);
  mask complex = (x < 0) & (size < __builtin_inff()) & ~whole;
  power = (vec)((mask)vec_where(odd, vec_copysign(power, x), power) | complex);
  return vec_where(y == 0, splat(1), power);
}

// sin(x + turn pi), for a turn of 0 or 1/2, with relative error 2e-7.
INLINE vec turned_sine(vec x, double turn, double exact(double)) {
  wide rounded = (WIDE(x) * 0.3183098861837907 + turn) + 0x1.8p52, n = rounded - 0x1.8p52 - turn;
  vec r = TO_FLOATS(WIDE(x) - n * 3.1415926218032837 - n * 3.178650954705639e-8), z = r * r;
  vec p = ((-2.38877485e-8f * z + 2.752532e-6f) * z - 1.9840867e-4f) * z + 0.0083333311f;
  bits sign = __builtin_convertvector((wide_bits)rounded, bits) << 31;
  vec sine = (vec)((bits)(r * ((p * z - 0.166666666f) * z + 1)) ^ sign);
  // Beyond this, the first of the two products with pi is no longer exact.
  mask huge = vec_abs(x) > 0x1p24f;
  if (__builtin_expect(across_lanes(vec_from_bool(huge), vec_add) != 0, 0)) {
    ROLLED for (int lane = 0; lane < LANES; lane++) {
      if (huge[lane]) sine[lane] = (float)exact(x[lane]);
    }
  }
  return sine;
}

INLINE vec vec_sin(vec x) { return turned_sine(x, 0, real_sin); }
INLINE vec vec_cos(vec x) { return turned_sine(x, 0.5, real_cos); }

// Scaled by a power of two where a square would overflow or vanish.
INLINE vec vec_hypot(vec x, vec y) {
  vec a = vec_abs(x), b = vec_abs(y), larger = vec_clamp_min(a, b);
  mask huge = larger > 0x1p50f, tiny = larger < 0x1p-50f;
  vec down = vec_where(huge, splat(0x1p-90f), vec_where(tiny, splat(0x1p90f), splat(1)));
  vec up = vec_where(huge, splat(0x1p90f), vec_where(tiny, splat(0x1p-90f), splat(1)));
  vec size = vec_sqrt((a * down) * (a * down) + (b * down) * (b * down)) * up;
  return vec_where((a == __builtin_inff()) | (b == __builtin_inff()), splat(__builtin_inff()),
                   size);
}

// Relative error 2e-7. The polynomial covers the first eighth of a turn.
INLINE vec vec_atan2(vec y, vec x) {
  vec a = vec_abs(x), b = vec_abs(y);
  mask steep = b > a;
  vec t = vec_where(a == b, vec_from_bool(a != 0), vec_where(steep, a, b) / vec_where(steep, b, a));
  vec z = t * t, p = ((0.00284223028f * z - 0.0160529187f) * z + 0.0426982065f) * z - 0.0750864171f;
  p = (((p * z + 0.106455805f) * z - 0.142058922f) * z + 0.199931453f) * z - 0.333331262f;
  vec angle = p * z * t + t;
  angle = vec_where(steep, 1.57079633f - angle, angle);
  return vec_copysign(vec_where((mask)x < 0, 3.14159265f - angle, angle), y);
}
