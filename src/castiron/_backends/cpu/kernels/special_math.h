// Special functions that no C library has, in float64. They are rare in models, so each is the
// shortest method that converges everywhere, not the fastest. The edges are PyTorch's.
#pragma once

#include "scalar_math.h"

#define OUTLINE static __attribute__((noinline, unused))
#define PI 3.14159265358979323846
#define SQRT_PI 1.77245385090551602730
#define SQRT_2 1.41421356237309504880
#define INFINITE __builtin_inf()
#define NOT_A_NUMBER __builtin_nan("")

// B(2k) for k from 1, the Bernoulli numbers of the Euler-Maclaurin formula.
static const double BERNOULLI[] = {1.0 / 6,  -1.0 / 30,     1.0 / 42, -1.0 / 30,
                                   5.0 / 66, -691.0 / 2730, 7.0 / 6};

OUTLINE double real_digamma(double x) {
  if (x == 0) return real_copysign(INFINITE, -x);
  if (x < 0 && x == real_floor(x)) return NOT_A_NUMBER;
  double sum = 0;
  if (x < 0) {
    sum = -PI / real_tan(PI * (x - real_trunc(x)));
    x = 1 - x;
  }
  for (; x < 12; x++) sum -= 1 / x;
  double tail = 0;
  for (int k = 7; k > 0; k--) tail = (tail + BERNOULLI[k - 1] / (2 * k)) / (x * x);
  return sum + real_log(x) - 0.5 / x - tail;
}

// Hurwitz's: the sum of (q + k)^-s.
OUTLINE double real_zeta(double s, double q) {
  if (s == 1) return INFINITE;
  if (s < 1) return NOT_A_NUMBER;
  if (q <= 0 && q == real_floor(q)) return INFINITE;
  if (q <= 0 && s != real_floor(s)) return NOT_A_NUMBER;
  double sum = 0;
  for (int k = 0; k < 12 || q < 12; k++, q++) {
    double term = real_pow(q, -s);
    sum += term;
    if (real_abs(term) < 0x1p-53 * real_abs(sum)) return sum;
  }
  double term = real_pow(q, -s);
  sum += term * (q / (s - 1) + 0.5);
  term *= s / (2 * q);
  for (int k = 1; k <= 7; k++) {
    sum += BERNOULLI[k - 1] * term;
    term *= (s + 2 * k - 1) * (s + 2 * k) / ((2 * k + 1) * (2 * k + 2) * q * q);
  }
  return sum;
}

// e^(x^2) erfc(x).
OUTLINE double real_erfcx(double x) {
  if (!(x > 20)) return real_exp(x * x) * real_erfc(x);
  double fraction = x;
  for (int k = 12; k > 0; k--) fraction = x + 0.5 * k / fraction;
  return 1 / (SQRT_PI * fraction);
}

// The x with erfc(x) = tail, for a tail up to 1. log(erfc) is concave, so Newton's method comes
// down to it steadily from a start that is too large.
OUTLINE double inverse_erfc(double tail) {
  if (tail == 0) return INFINITE;
  double wanted = real_log(tail), x = real_sqrt(-wanted);
  for (int step = 0; step < 6; step++) {
    double scaled = real_erfcx(x);
    x += (real_log(scaled) - x * x - wanted) * scaled * (SQRT_PI / 2);
  }
  return x;
}

OUTLINE double real_erfinv(double y) {
  if (real_abs(y) < 1e-4) return SQRT_PI / 2 * y * (1 + PI / 12 * y * y);
  return real_copysign(inverse_erfc(1 - real_abs(y)), y);
}

INLINE double real_ndtri(double p) {
  return real_copysign(SQRT_2 * inverse_erfc(2 * (p < 0.5 ? p : 1 - p)), p - 0.5);
}

// The series for the lower incomplete gamma function, or the continued fraction for the upper.
OUTLINE double incomplete_gamma(double a, double x, bool upper) {
  if (!(a >= 0 && x >= 0) || (a == x && (a == 0 || a == INFINITE))) return NOT_A_NUMBER;
  if (a == 0 || x == INFINITE) return !upper;
  if (x == 0 || a == INFINITE) return upper;
  if (a > 1e7) {  // Wilson and Hilferty's normal limit
    double z = (real_pow(x / a, 1.0 / 3) - 1 + 1 / (9 * a)) * real_sqrt(4.5 * a);
    return real_erfc(upper ? z : -z) / 2;
  }
  double scale = real_exp(a * real_log(x) - x - real_lgamma(a)), rest = 0;
  int64_t terms = 120 + (int64_t)(9 * real_sqrt(a));
  if (x < a + 1) {
    for (int64_t k = terms; k > 0; k--) rest = (1 + rest) * x / (a + k);
    return upper ? 1 - scale * (1 + rest) / a : scale * (1 + rest) / a;
  }
  for (int64_t k = terms; k > 0; k--) rest = k * (a - k) / (x - a + 2 * k + 1 + rest);
  return upper ? scale / (x - a + 1 + rest) : 1 - scale / (x - a + 1 + rest);
}

INLINE double real_igamma(double a, double x) { return incomplete_gamma(a, x, false); }
INLINE double real_igammac(double a, double x) { return incomplete_gamma(a, x, true); }

// e^-|x| I(order, |x|): by its power series, and for a large x by its asymptotic one.
OUTLINE double scaled_bessel_i(double x, int order) {
  x = real_abs(x);
  double sum = 1;
  if (x < 20) {
    for (int k = 40; k > 0; k--) sum = 1 + sum * x * x / (4 * k * (k + order));
    return sum * (order ? x / 2 : 1) * real_exp(-x);
  }
  for (int k = 24; k > 0; k--)
    sum = 1 + sum * ((2 * k - 1) * (2 * k - 1) - 4 * order) / (8 * k * x);
  return sum / real_sqrt(2 * PI * x);
}

// e^x K(order, x), the integral of e^(x - x cosh t) cosh(order t), by the trapezoidal rule.
OUTLINE double scaled_bessel_k(double x, int order) {
  if (!(x > 0)) return x == 0 ? INFINITE : NOT_A_NUMBER;
  if (x == INFINITE) return 0;
  double step = 0.25 / real_sqrt(1 + x / 4), sum = 0.5;
  for (int k = 1;; k++) {
    double half = real_sinh(k * step / 2), rise = 2 * half * half;
    if (x * rise > 45) return sum * step;
    sum += real_exp(-x * rise) * (order ? 1 + rise : 1);
  }
}

INLINE double real_i0e(double x) { return scaled_bessel_i(x, 0); }
INLINE double real_i1e(double x) { return real_copysign(scaled_bessel_i(x, 1), x); }
INLINE double real_scaled_modified_bessel_k0(double x) { return scaled_bessel_k(x, 0); }
INLINE double real_scaled_modified_bessel_k1(double x) { return scaled_bessel_k(x, 1); }

// Orthogonal polynomials, by their recurrences. A degree is truncated, and a negative one gives 0.
#define POLYNOMIAL(first, next)                            \
  if (!(degree < 0x1p53)) return 0;                        \
  double before = 1, now = first;                          \
  for (double k = 1; k + 1 <= degree && now == now; k++) { \
    double following = next;                               \
    before = now, now = following;                         \
  }                                                        \
  return degree >= 1 ? now : degree > -1

// The four kinds differ in their polynomial of degree 1, which is `first`.
OUTLINE double chebyshev(double x, double first, double degree) {
  if (degree > 64 && real_abs(x) <= 1) {  // so that no degree takes long
    double n = real_trunc(degree), angle = real_acos(x), sine = real_sin(angle);
    double ratio = real_abs(x) < 1 ? real_sin(n * angle) / sine : n * real_pow(x, n - 1);
    return real_cos(n * angle) + (first - x) * ratio;
  }
  POLYNOMIAL(first, 2 * x * now - before);
}

INLINE double real_chebyshev_polynomial_t(double x, double n) { return chebyshev(x, x, n); }
INLINE double real_chebyshev_polynomial_u(double x, double n) { return chebyshev(x, 2 * x, n); }
INLINE double real_chebyshev_polynomial_v(double x, double n) { return chebyshev(x, 2 * x - 1, n); }
INLINE double real_chebyshev_polynomial_w(double x, double n) { return chebyshev(x, 2 * x + 1, n); }

OUTLINE double real_hermite_polynomial_h(double x, double degree) {
  POLYNOMIAL(2 * x, 2 * x * now - 2 * k * before);
}

OUTLINE double real_hermite_polynomial_he(double x, double degree) {
  POLYNOMIAL(x, x * now - k * before);
}

OUTLINE double real_laguerre_polynomial_l(double x, double degree) {
  POLYNOMIAL(1 - x, ((2 * k + 1 - x) * now - k * before) / (k + 1));
}

OUTLINE double real_legendre_polynomial_p(double x, double degree) {
  POLYNOMIAL(x, ((2 * k + 1) * x * now - k * before) / (k + 1));
}
#undef POLYNOMIAL
